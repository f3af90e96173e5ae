//! The text of the faults that wait for a request.

use std::time::Duration;

use kafka_protocol::messages::ApiKey;

use super::Fault;
use crate::client_relay::{APIS_WITH_TOPICS, Action, Filter, Moment, RequestRule, api_name, parse_api, parse_error};
use crate::values::{parse_duration, parse_topic};

pub(super) const REQUEST_VERBS: [&str; 5] = ["lose-reply", "fail", "delay", "late", "on"];
/// This is long enough for a client to connect again and retry.
const DEFAULT_DELAY: Duration = Duration::from_secs(2);
/// This bounds how deep `on` can nest.
const MAX_WORDS: usize = 200;

/// The words after a verb, sorted.
struct Words<'a> {
    /// For `on`, those after the API are the fault that it fires, with that fault's own options.
    operands: Vec<&'a str>,
    /// Its API is not set yet.
    filter: Filter,
    delay: Option<Duration>,
    moment: Option<Moment>,
}

pub(super) fn parse(verb: &str, words: &[&str]) -> Result<Fault, String> {
    if words.len() > MAX_WORDS {
        return Err(format!("{verb} takes at most {MAX_WORDS} words"));
    }
    let Words { operands, filter, delay, moment } = Words::sort(verb, words)?;
    let Some((api, rest)) = operands.split_first() else { return Err(usage(verb)) };
    let filter = Filter { api: parse_api(api)?, ..filter };
    if filter.topic.is_some() && !APIS_WITH_TOPICS.contains(&filter.api) {
        return Err(format!("{} requests cannot be chosen by topic; leave out --topic", api_name(filter.api)));
    }
    let delay = || match (rest, delay) {
        ([], _) => Ok(delay.unwrap_or(DEFAULT_DELAY)),
        ([duration], None) => parse_duration(duration),
        _ => Err(usage(verb)),
    };
    let action = match (verb, rest) {
        ("lose-reply", []) => Action::LoseReply,
        ("fail", [error]) => Action::Fail(parse_error(error)?),
        ("delay", _) => Action::Delay(delay()?),
        ("late", _) => Action::Late(delay()?),
        ("on", [first, ..]) if *first != "list" => {
            let fault = Box::new(Fault::parse(rest)?);
            return Ok(Fault::On { filter, moment: moment.unwrap_or(Moment::Before), fault });
        }
        _ => return Err(usage(verb)),
    };
    Ok(Fault::Request(RequestRule { filter, action }))
}

impl<'a> Words<'a> {
    fn sort(verb: &str, words: &[&'a str]) -> Result<Self, String> {
        let mut sorted = Self { operands: Vec::new(), filter: Filter::new(ApiKey::Produce), delay: None, moment: None };
        let mut words = words.iter().copied();
        while let Some(word) = words.next() {
            let inner_verb = sorted.operands.get(1).filter(|_| verb == "on");
            // A request fault that `on` fires has options of the same names, so all that follows it is its own.
            if !word.starts_with("--") || inner_verb.is_some_and(|inner| REQUEST_VERBS.contains(inner)) {
                sorted.operands.push(word);
                continue;
            }
            let (name, attached) = word.split_once('=').map_or((word, None), |(name, value)| (name, Some(value)));
            let mut value = || {
                let value = attached.or_else(|| words.next()).filter(|value| !value.is_empty());
                value.ok_or_else(|| format!("{name} needs a value"))
            };
            match (verb, name) {
                (_, "--topic") => sorted.filter.topic = Some(parse_topic(value()?)?.to_owned()),
                (_, "--client") => sorted.filter.client = Some(value()?.to_owned()),
                (_, "--count") => sorted.filter.count = parse_count(value()?)?,
                (_, "--skip") => {
                    let text = value()?;
                    sorted.filter.skip = text.parse().map_err(|_| format!("--skip takes a number, not {text:?}"))?;
                }
                ("delay" | "late", "--delay") => sorted.delay = Some(parse_duration(value()?)?),
                ("on", "--before" | "--after") if attached.is_none() => {
                    let moment = if name == "--before" { Moment::Before } else { Moment::After };
                    if sorted.moment.replace(moment).is_some_and(|earlier| earlier != moment) {
                        return Err("on takes --before or --after, and not both".to_owned());
                    }
                }
                _ if inner_verb.is_some() => sorted.operands.push(word),
                _ => return Err(format!("{verb} has no option {word:?}")),
            }
        }
        Ok(sorted)
    }
}

fn parse_count(text: &str) -> Result<Option<u64>, String> {
    match (text, text.parse()) {
        ("all", _) => Ok(None),
        (_, Ok(count @ 1..)) => Ok(Some(count)),
        _ => Err(format!("--count takes a number from 1 on, or all, not {text:?}")),
    }
}

fn usage(verb: &str) -> String {
    match verb {
        "fail" => "fail needs an API and an error, as in: fail produce NOT_ENOUGH_REPLICAS".to_owned(),
        "on" => "on needs an API and a fault, as in: on produce --after kill leader:orders/0".to_owned(),
        "lose-reply" => "lose-reply needs one API, as in: lose-reply produce".to_owned(),
        _ => format!("{verb} needs one API, as in: {verb} produce --delay 2s"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Fault, String> {
        Fault::parse(&text.split_whitespace().collect::<Vec<_>>())
    }

    #[test]
    fn a_fault_is_shown_in_one_spelling_that_reads_back() {
        for (text, shown) in [
            ("lose-reply Produce", "lose-reply produce"),
            (
                "fail --count=3 OFFSET_COMMIT 16 --client a=b",
                "fail offset-commit NOT_COORDINATOR --client a=b --count 3",
            ),
            ("delay fetch --topic orders --count all", "delay fetch --delay 2s --topic orders --count all"),
            ("late produce 1500ms --skip 2", "late produce --delay 1500ms --skip 2"),
            ("on end-txn kill 1 2", "on end-txn --before kill 1 2"),
            ("on produce slow 1 2 --after --delay 1s --count 2", "on produce --after --count 2 slow 1 2 --delay 1s"),
            (
                "on fetch --count 2 lose-reply commit --count 3",
                "on fetch --before --count 2 lose-reply offset-commit --count 3",
            ),
            ("on produce --after isolate client:billing", "on produce --after isolate client:billing"),
        ] {
            let fault = parse(text).unwrap();
            assert_eq!(fault.to_string(), shown);
            assert_eq!(parse(shown), Ok(fault));
        }
    }

    #[test]
    fn each_mistake_is_named() {
        let deep = "on produce ".repeat(100_000);
        for (text, expected) in [
            ("lose-reply", "needs one API"),
            ("lose-reply produce fetch", "needs one API"),
            ("lose-reply produse", "did you mean produce?"),
            ("lose-reply produce --delay 1s", "has no option"),
            ("lose-reply produce --after", "has no option"),
            ("lose-reply produce --count 0", "from 1 on"),
            ("lose-reply produce --count", "needs a value"),
            ("lose-reply produce --topic a/0", "is not a topic's name"),
            ("lose-reply heartbeat --topic orders", "cannot be chosen by topic"),
            ("fail produce", "needs an API and an error"),
            ("fail produce NOT_ENOUGH_REPLICA", "did you mean NOT_ENOUGH_REPLICAS?"),
            ("delay produce soon", "is not a duration"),
            ("on produce", "needs an API and a fault"),
            ("on produce list", "needs an API and a fault"),
            ("on produce --before --after kill 1", "not both"),
            ("on produce maim 1", "is not a fault"),
            ("on produce kill 1 --one-way", "kill has no option"),
            (&deep, "at most 200 words"),
        ] {
            assert!(parse(text).unwrap_err().contains(expected), "{expected}: {:?}", parse(text));
        }
    }
}

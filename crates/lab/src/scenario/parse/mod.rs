//! Reads a scenario's text. It touches nothing else, and gives every mistake its line.

mod clients;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::time::Duration;

use highwater_client::producer::Acks;
use highwater_client::{IsolationLevel, TopicPartition};
use highwater_metadata::settings::{self, Settings};

use super::member::{MemberOptions, RebalanceProtocol};
use super::question::Draft;
use super::{Action, Batch, Chapter, LineError, Measure, Occupation, Scenario, Step, Test, View};
use crate::Role;
use crate::builder::{check_racks, check_shape};
use crate::checker::MAX_RATE;
use crate::fault::Operation;
use crate::fault::{Fault, Target, VERBS};
use crate::node_config::check_setting;
use crate::node_ids::{MAX_BROKERS, MAX_CONTROLLERS, NodeIds};
use crate::values::{parse_duration, parse_partition, parse_topic};

const MAX_PARTITIONS: i32 = 10_000;
const MAX_RECORDS: usize = 1_000_000;
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// This is Kafka's default.
const TRANSACTION_TIMEOUT: Duration = Duration::from_secs(60);
/// Slow enough for the eye to follow on the page.
const LOAD_RATE: u32 = 10;
const STEPS: &str = "topic, alter, grow, write, load, produce, consume, join, leave, producer, send, commit, abort, \
                     wait, explain, expect, or a fault";
const MEASURES: &str = "leader, isr, replicas, high-watermark, stable-offset, log-start, log-end, readable, \
                        read-committed, explanation, write, answer, events, faults, verdict, lost, duplicated, \
                        assigned, paused, lag, records, segments, leader-epoch, batches, consumed, committed, reading, \
                        idle, new-terms or current-voters";
const VIEWS: [&str; 6] = ["replicas", "producer", "log", "group", "controller", "record"];

/// What has been read so far, and what later lines may refer to.
struct Parser {
    scenario: Scenario,
    /// The nodes that the cluster may have by the present line.
    nodes: NodeIds,
    /// Each topic's number of partitions.
    topics: BTreeMap<String, i32>,
    /// The topics that have been written to.
    written: BTreeSet<String>,
    has_write: bool,
    has_produced: bool,
    has_consumed: bool,
    question: Option<Draft>,
    /// The racks and the settings are checked at the end, because the lines that shape the cluster come in any order.
    racks_line: usize,
    setting_lines: Vec<usize>,
    members: BTreeSet<String>,
    groups: BTreeSet<String>,
    producers: BTreeSet<String>,
}

impl Scenario {
    pub fn parse(text: &str) -> Result<Self, LineError> {
        let scenario = Self {
            title: String::new(),
            theory: None,
            next_lesson: None,
            chapters: Vec::new(),
            brokers: 3,
            controllers: 3,
            racks: vec![],
            settings: vec![],
        };
        let mut parser = Parser {
            nodes: NodeIds::new(scenario.brokers, scenario.controllers),
            scenario,
            topics: BTreeMap::new(),
            written: BTreeSet::new(),
            has_write: false,
            has_produced: false,
            has_consumed: false,
            question: None,
            racks_line: 0,
            setting_lines: Vec::new(),
            members: Default::default(),
            groups: Default::default(),
            producers: Default::default(),
        };
        let mut last = 1;
        for (line, text) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let text = text.trim();
            last = line;
            if text.contains(|letter: char| letter.is_control() && letter != '\t') {
                return Err(LineError { line, problem: "it has a control character".to_owned() });
            }
            let is_blank = text.is_empty() || text.starts_with('#');
            if !is_blank && !parser.question.as_mut().is_some_and(|question| question.extend(text)) {
                parser.finish_question()?;
                parser.read(line, text).map_err(|problem| LineError { line, problem })?;
            }
        }
        parser.finish_question()?;
        parser.check_settings()?;
        check_shape(&parser.scenario.builder())
            .map_err(|error| LineError { line: parser.racks_line, problem: error.to_string() })?;
        match parser.has_steps() {
            true => Ok(parser.scenario),
            false => Err(LineError { line: last, problem: format!("there is no step; a step is {STEPS}") }),
        }
    }
}

impl Parser {
    fn read(&mut self, line: usize, text: &str) -> Result<(), String> {
        if let Some(question) = text.strip_prefix('?') {
            if self.opening_chapter().question.is_some() {
                return Err("a part has one question; put a step before the next".to_owned());
            }
            self.question = Some(Draft::new(line, question.trim()));
            return Ok(());
        }
        if text.starts_with(['-', '+']) {
            return Err("an answer belongs below a question, which starts with \"?\"".to_owned());
        }
        if let Some(narration) = text.strip_prefix('>') {
            self.narrate(narration.trim());
            return Ok(());
        }
        let words: Vec<_> = text.split_whitespace().collect();
        match words[..] {
            ["theory", link] => self.scenario.theory = Some(link.to_owned()),
            ["view", name] | ["view", name @ "group", _] if VIEWS.contains(&name) => {
                let view = View { name: name.to_owned(), group: words.get(2).map(|group| (*group).to_owned()) };
                self.opening_chapter().view = Some(view);
            }
            ["title", _, ..] => self.scenario.title = words[1..].join(" "),
            [name @ ("brokers" | "controllers" | "racks" | "set"), ..] if self.has_steps() => {
                return Err(format!("{name} shapes the cluster, so it must come before the first step"));
            }
            ["brokers", count] => self.set_shape(number(count, 1..=MAX_BROKERS)?, self.scenario.controllers),
            ["controllers", count] => self.set_shape(self.scenario.brokers, number(count, 1..=MAX_CONTROLLERS)?),
            ["racks", _, ..] => {
                self.scenario.racks = words[1..].join(" ").split(',').map(|name| name.trim().to_owned()).collect();
                check_racks(&self.scenario.racks, MAX_BROKERS)?;
                self.racks_line = line;
            }
            ["set", setting] => {
                let (name, value) = pair(setting)?;
                check_setting(name)?;
                self.scenario.settings.push((name.to_owned(), value.to_owned()));
                self.setting_lines.push(line);
            }
            _ => {
                let step = Step { line, text: words.join(" "), action: self.action(&words)? };
                match self.scenario.chapters.last_mut() {
                    Some(chapter) => chapter.steps.push(step),
                    None => self.scenario.chapters.push(Chapter { steps: vec![step], ..Chapter::default() }),
                }
            }
        }
        Ok(())
    }

    fn set_shape(&mut self, brokers: usize, controllers: usize) {
        self.scenario.brokers = brokers;
        self.scenario.controllers = controllers;
        self.nodes = NodeIds::new(brokers, controllers);
    }

    /// Checks the settings together, since one may set the bounds of another. Blames the line that brings the mistake.
    fn check_settings(&self) -> Result<(), LineError> {
        let settings = &self.scenario.settings;
        let problem_of = |count: usize| {
            let pairs = settings[..count].iter().map(|(name, value)| (name.as_str(), value.as_str()));
            Settings::new(pairs).err().map(|error| error.to_string())
        };
        let Some(problem) = problem_of(settings.len()) else { return Ok(()) };
        let count = (1..settings.len()).find(|&count| problem_of(count).as_ref() == Some(&problem));
        Err(LineError { line: self.setting_lines[count.unwrap_or(settings.len()) - 1], problem })
    }

    fn narrate(&mut self, text: &str) {
        let narration = &mut self.opening_chapter().narration;
        narration.extend([if narration.is_empty() { "" } else { " " }, text]);
    }

    fn finish_question(&mut self) -> Result<(), LineError> {
        if let Some(draft) = self.question.take() {
            self.opening_chapter().question = Some(draft.finish()?);
        }
        Ok(())
    }

    /// Returns the last chapter if it has no step yet, and else begins one.
    fn opening_chapter(&mut self) -> &mut Chapter {
        let chapters = &mut self.scenario.chapters;
        if chapters.last().is_none_or(|chapter| !chapter.steps.is_empty()) {
            chapters.push(Chapter::default());
        }
        chapters.last_mut().expect("there is one now")
    }

    fn has_steps(&self) -> bool {
        self.scenario.chapters.first().is_some_and(|chapter| !chapter.steps.is_empty())
    }

    fn action(&mut self, words: &[&str]) -> Result<Action, String> {
        match *words {
            ["topic", name, ref options @ ..] => self.topic(name, options),
            ["alter", topic, ref options @ ..] if !options.is_empty() => {
                let settings = options.iter().map(|word| topic_setting(pair(word)?)).collect::<Result<_, _>>()?;
                Ok(Action::Alter { topic: self.known_topic(topic)?, settings })
            }
            ["grow", topic, count] => {
                let topic = self.known_topic(topic)?;
                let partitions = number(count, self.topics[&topic] + 1..=MAX_PARTITIONS)?;
                self.topics.insert(topic.clone(), partitions);
                Ok(Action::Grow { topic, partitions })
            }
            ["produce", topic, count, ref options @ ..] => self.produce(topic, count, options),
            ["consume", group, partition, count, ref options @ ..] => self.consume(group, partition, count, options),
            ["write", partition, count, ref options @ ..] => self.write(partition, count, options),
            ["load", topic, ref options @ ..] => self.load(topic, options),
            ["join", group, member, topic, ref options @ ..] => self.join(group, member, topic, options),
            ["leave", member] => {
                let member = known(&self.members, member, "joined")?;
                self.members.remove(&member);
                Ok(Action::Leave { member })
            }
            ["producer", name, id, ref options @ ..] => self.producer(name, id, options),
            ["send", producer, partition, count] => Ok(Action::Send {
                producer: self.known_producer(producer)?,
                partition: self.partition(partition)?,
                count: number(count, 1..=MAX_RECORDS)?,
            }),
            [verb @ ("commit" | "abort"), producer] => {
                Ok(Action::End { producer: self.known_producer(producer)?, commit: verb == "commit" })
            }
            ["wait", time] => parse_duration(time).map(Action::Wait),
            ["explain", partition] => self.partition(partition).map(Action::Explain),
            ["expect", _, ..] => self.expectation(&words[1..]),
            [verb, ..] if VERBS.contains(&verb) => self.fault(words),
            _ => Err(usage(words.first().copied().unwrap_or_default())),
        }
    }

    fn topic(&mut self, name: &str, options: &[&str]) -> Result<Action, String> {
        let mut partitions = 1;
        let mut replicas = Vec::new();
        let mut settings = Vec::new();
        for option in options {
            match pair(option)? {
                ("partitions", count) => partitions = number(count, 1..=MAX_PARTITIONS)?,
                ("replicas", ids) => replicas = self.brokers(ids)?,
                setting => settings.push(topic_setting(setting)?),
            }
        }
        if self.topics.insert(parse_topic(name)?.to_owned(), partitions).is_some() {
            return Err(format!("the topic {name} exists already"));
        }
        Ok(Action::Topic { name: name.to_owned(), partitions, replicas, settings })
    }

    fn write(&mut self, partition: &str, count: &str, options: &[&str]) -> Result<Action, String> {
        let partition = self.partition(partition)?;
        let count = number(count, 1..=MAX_RECORDS)?;
        let mut batch = Batch { partition, count, acks: Acks::All, via: None, keys: None, timeout: WRITE_TIMEOUT };
        for option in options {
            match pair(option)? {
                ("acks", value) => batch.acks = acks(value)?,
                ("via", id) => batch.via = Some(self.broker(id)?),
                ("keys", count) => batch.keys = Some(number(count, 1..=MAX_RECORDS as u64)?),
                ("timeout", time) => batch.timeout = parse_duration(time)?,
                (name, _) => return Err(format!("write has no option {name:?}, only acks, via, keys and timeout")),
            }
        }
        self.has_write = true;
        self.written.insert(batch.partition.topic().to_owned());
        Ok(Action::Write(batch))
    }

    fn load(&mut self, topic: &str, options: &[&str]) -> Result<Action, String> {
        let topic = self.known_topic(topic)?;
        let mut wanted = Acks::All;
        let mut rate = LOAD_RATE;
        for option in options {
            match pair(option)? {
                ("acks", value) => wanted = acks(value)?,
                ("rate", count) => rate = number(count, 1..=MAX_RATE)?,
                (name, _) => return Err(format!("load has no option {name:?}, only acks and rate")),
            }
        }
        self.written.insert(topic.clone());
        Ok(Action::Load { topic, acks: wanted, rate })
    }

    fn join(&mut self, group: &str, member: &str, topic: &str, words: &[&str]) -> Result<Action, String> {
        let mut options = MemberOptions::default();
        for word in words {
            match pair(word)? {
                ("protocol", "eager") => options.protocol = Some(RebalanceProtocol::Eager),
                ("protocol", "cooperative") => options.protocol = Some(RebalanceProtocol::Cooperative),
                ("protocol", "consumer") => options.protocol = Some(RebalanceProtocol::Consumer),
                ("protocol", name) => return Err(format!("protocol is eager, cooperative or consumer, not {name:?}")),
                ("rack", name) => options.rack = Some(self.rack(name)?),
                ("revoke", time) => options.revoke = parse_duration(time)?,
                (name, _) => return Err(format!("join has no option {name:?}, only protocol, rack and revoke")),
            }
        }
        if !self.members.insert(member.to_owned()) {
            return Err(format!("the member {member:?} has joined already"));
        }
        self.groups.insert(group.to_owned());
        Ok(Action::Join {
            group: group.to_owned(),
            member: member.to_owned(),
            topic: self.known_topic(topic)?,
            options,
        })
    }

    fn producer(&mut self, name: &str, transactional_id: &str, options: &[&str]) -> Result<Action, String> {
        let mut timeout = TRANSACTION_TIMEOUT;
        for option in options {
            match pair(option)? {
                ("timeout", time) => timeout = parse_duration(time)?,
                (name, _) => return Err(format!("producer has no option {name:?}, only timeout")),
            }
        }
        if timeout.is_zero() || i32::try_from(timeout.as_millis()).is_err() {
            return Err(format!("a transaction's timeout is from 1ms to {}ms", i32::MAX));
        }
        if !self.producers.insert(name.to_owned()) {
            return Err(format!("the producer {name:?} has started already"));
        }
        Ok(Action::Producer { name: name.to_owned(), transactional_id: transactional_id.to_owned(), timeout })
    }

    fn fault(&mut self, words: &[&str]) -> Result<Action, String> {
        let fault = Fault::parse(words)?;
        self.check_fault(&fault).map(|()| Action::Fault(fault))
    }

    fn check_fault(&mut self, fault: &Fault) -> Result<(), String> {
        fault.check_ends()?;
        for target in fault.targets() {
            match target {
                Target::Node(id) if !self.nodes.contains(*id) => return Err(format!("the cluster has no node {id}")),
                Target::Leader(partition) | Target::Follower(partition) => self.check_partition(partition)?,
                Target::Rack(name) => _ = self.rack(name)?,
                _ => {}
            }
        }
        let check_topic = |topic: &Option<String>| topic.iter().try_for_each(|name| self.known_topic(name).map(drop));
        match fault {
            Fault::Corrupt(_, partition) => self.check_partition(partition),
            Fault::Operation(Operation::Add(role)) => self.nodes.add(*role).map(drop),
            Fault::Operation(Operation::Remove(Target::Node(id))) => self.nodes.remove(*id),
            Fault::Request(rule) => check_topic(&rule.filter.topic),
            Fault::On { filter, fault, .. } => {
                check_topic(&filter.topic)?;
                self.check_fault(fault)
            }
            _ => Ok(()),
        }
    }

    fn expectation(&self, words: &[&str]) -> Result<Action, String> {
        let at = words.iter().skip(1).position(|word| matches!(*word, "=" | "<" | ">" | "has")).map(|at| at + 1);
        let at = at.filter(|at| at + 1 < words.len()).ok_or_else(|| usage("expect"))?;
        let measure = self.measure(&words[..at])?;
        let value = words[at + 1..].join(" ");
        let is_text = matches!(
            measure,
            Measure::Explanation(_)
                | Measure::Write
                | Measure::Answer(_)
                | Measure::Events
                | Measure::Faults
                | Measure::Records(_)
                | Measure::Consumed
        );
        let count = || number(&value, 0..=i64::MAX);
        let test = match (&measure, words[at]) {
            (_, "has") if is_text => Test::Has(value),
            _ if is_text => return Err(format!("{} is text, so compare it with has", words[0])),
            (Measure::Leader(_) | Measure::Isr(_), "=") if value == "none" => Test::Is(value),
            (Measure::Leader(_), "=") => Test::Is(self.broker(&value)?.to_string()),
            (Measure::Isr(_) | Measure::Replicas(_), "=") => Test::Is(super::expect::sorted(self.brokers(&value)?)),
            (Measure::Verdict(_), "=") if value == "clean" => Test::Is(value),
            (Measure::Verdict(_), _) => return Err("a verdict can only be = clean; else count what is lost".to_owned()),
            (Measure::Leader(_) | Measure::Isr(_) | Measure::Replicas(_), _) => {
                return Err(format!("compare {} with =", words[0]));
            }
            (_, "=") => Test::Is(count()?.to_string()),
            (_, "<") => Test::Below(count()?),
            (_, ">") => Test::Above(count()?),
            _ => return Err(format!("{} is a number, so compare it with =, < or >", words[0])),
        };
        Ok(Action::Expect(measure, test))
    }

    fn measure(&self, words: &[&str]) -> Result<Measure, String> {
        Ok(match *words {
            ["leader", partition] => Measure::Leader(self.partition(partition)?),
            ["replicas", partition] => Measure::Replicas(self.partition(partition)?),
            ["isr", partition] => Measure::Isr(self.partition(partition)?),
            ["high-watermark", partition] => Measure::HighWatermark(self.partition(partition)?),
            ["log-start", partition] => Measure::LogStart(self.partition(partition)?),
            ["log-end", partition, broker] => Measure::LogEnd(self.partition(partition)?, self.broker(broker)?),
            ["stable-offset", partition] => Measure::StableOffset(self.partition(partition)?),
            ["readable", partition] => Measure::Readable(self.partition(partition)?, IsolationLevel::ReadUncommitted),
            ["read-committed", partition] => {
                Measure::Readable(self.partition(partition)?, IsolationLevel::ReadCommitted)
            }
            ["explanation", partition] => Measure::Explanation(self.partition(partition)?),
            ["write"] if self.has_write => Measure::Write,
            ["write"] => return Err("no write comes before this".to_owned()),
            ["answer", producer] => Measure::Answer(self.known_producer(producer)?),
            ["events"] => Measure::Events,
            ["faults"] => Measure::Faults,
            ["verdict", topic] => Measure::Verdict(known(&self.written, topic, "been written to")?),
            ["lost", topic] => Measure::Lost(known(&self.written, topic, "been written to")?),
            ["duplicated", topic] => Measure::Duplicated(known(&self.written, topic, "been written to")?),
            ["assigned", member] => Measure::Assigned(known(&self.members, member, "joined")?),
            ["paused", member] => Measure::Paused(known(&self.members, member, "joined")?),
            ["lag", group] => Measure::Lag(known(&self.groups, group, "had a member")?),
            ["records", partition] => Measure::Records(self.partition(partition)?),
            ["segments", partition] => Measure::Segments(self.partition(partition)?),
            ["leader-epoch", partition] => Measure::LeaderEpoch(self.partition(partition)?),
            ["batches"] if self.has_produced => Measure::Batches,
            ["batches"] => return Err("no produce comes before this".to_owned()),
            ["consumed"] if self.has_consumed => Measure::Consumed,
            ["consumed"] => return Err("no consume comes before this".to_owned()),
            ["committed", group, partition] => {
                Measure::Committed(known(&self.groups, group, "had a member")?, self.partition(partition)?)
            }
            ["reading", group] => Measure::Members(known(&self.groups, group, "had a member")?, Occupation::Reading),
            ["idle", group] => Measure::Members(known(&self.groups, group, "had a member")?, Occupation::Idle),
            ["new-terms"] => Measure::NewTerms,
            ["current-voters"] => Measure::CurrentVoters,
            _ => return Err(format!("cannot measure {:?}; give {MEASURES}, and what it is of", words.join(" "))),
        })
    }

    fn known_producer(&self, name: &str) -> Result<String, String> {
        known(&self.producers, name, "started as a producer")
    }

    fn known_topic(&self, name: &str) -> Result<String, String> {
        let found = self.topics.get_key_value(name).map(|(name, _)| name.clone());
        found.ok_or_else(|| format!("no earlier line creates the topic {name:?}"))
    }

    fn partition(&self, text: &str) -> Result<TopicPartition, String> {
        parse_partition(text).and_then(|partition| self.check_partition(&partition).map(|()| partition))
    }

    fn check_partition(&self, partition: &TopicPartition) -> Result<(), String> {
        let count = self.topics[&self.known_topic(partition.topic())?];
        if partition.partition() < count { Ok(()) } else { Err(format!("there is no partition {partition}")) }
    }

    fn rack(&self, name: &str) -> Result<String, String> {
        let found = self.scenario.racks.iter().find(|rack| *rack == name).cloned();
        found.ok_or_else(|| format!("the cluster has no rack {name:?}"))
    }

    fn broker(&self, text: &str) -> Result<i32, String> {
        let found = self.nodes.with_role(Role::Broker).find(|&id| text.parse() == Ok(id));
        found.ok_or_else(|| format!("the cluster has no broker {text:?}"))
    }

    fn brokers(&self, text: &str) -> Result<Vec<i32>, String> {
        let ids = text.split(',').map(|id| self.broker(id.trim())).collect::<Result<Vec<_>, _>>()?;
        let repeats = ids.iter().collect::<BTreeSet<_>>().len() < ids.len();
        if repeats { Err(format!("{text:?} names a broker twice")) } else { Ok(ids) }
    }
}

fn usage(word: &str) -> String {
    let form = match word {
        "title" => "title TEXT",
        "theory" => "theory LINK",
        "view" => "view replicas|producer|log|controller|record, or view group [GROUP]",
        "grow" => "grow TOPIC PARTITIONS",
        "produce" => "produce TOPIC COUNT [keys=a,b] [partitioner=NAME] [linger=5ms] [every=10ms|ack] [value=null]",
        "consume" => "consume GROUP TOPIC/N COUNT [commit-after=N]",
        "brokers" => "brokers COUNT",
        "controllers" => "controllers COUNT",
        "racks" => "racks NAME,NAME,...",
        "set" => "set NAME=VALUE",
        "topic" => "topic NAME [partitions=N] [replicas=1,2,3] [SETTING=VALUE ...]",
        "alter" => "alter TOPIC SETTING=VALUE ...",
        "write" => "write TOPIC/N COUNT [acks=1] [via=BROKER] [keys=N] [timeout=1s]",
        "load" => "load TOPIC [acks=1] [rate=N]",
        "join" => "join GROUP MEMBER TOPIC [protocol=eager|cooperative|consumer] [rack=NAME] [revoke=1s]",
        "leave" => "leave MEMBER",
        "producer" => "producer NAME TRANSACTIONAL-ID [timeout=60s]",
        "send" => "send PRODUCER TOPIC/N COUNT",
        "commit" => "commit PRODUCER",
        "abort" => "abort PRODUCER",
        "wait" => "wait DURATION",
        "explain" => "explain TOPIC/N",
        "expect" => "expect MEASURE =|<|>|has VALUE",
        _ => return format!("{word:?} is not a step; a step is {STEPS}"),
    };
    format!("write this as: {form}")
}

fn known(names: &BTreeSet<String>, name: &str, done: &str) -> Result<String, String> {
    names.get(name).cloned().ok_or_else(|| format!("{name:?} has not {done} by this line"))
}

fn number<N: FromStr + PartialOrd + Display>(text: &str, range: RangeInclusive<N>) -> Result<N, String> {
    let read = text.parse().ok().filter(|number| range.contains(number));
    read.ok_or_else(|| format!("{text:?} is not a number from {} to {}", range.start(), range.end()))
}

fn pair(word: &str) -> Result<(&str, &str), String> {
    word.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or_else(|| format!("{word:?} is not NAME=VALUE"))
}

fn acks(value: &str) -> Result<Acks, String> {
    match value {
        "1" => Ok(Acks::Leader),
        "all" => Ok(Acks::All),
        _ => Err(format!("acks is 1 or all, not {value:?}")),
    }
}

fn topic_setting((name, value): (&str, &str)) -> Result<(String, String), String> {
    let setting = (name.to_owned(), value.to_owned());
    settings::Target::Topic.validate(&[setting.clone()].into()).map(|_| setting).map_err(|error| error.to_string())
}

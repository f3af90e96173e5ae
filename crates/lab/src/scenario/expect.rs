//! The `expect` step: it measures the cluster until the expectation holds, or its time is up.

use std::time::Duration;

use highwater_client::IsolationLevel;
use highwater_client::admin::GroupOffset;
use highwater_metadata::NodeId;
use highwater_metadata::query::{Answer, EventsQuery, Query};
use tokio::time::{Instant, sleep, timeout};

use super::clients::{record_text, records_text};
use super::{Measure, Occupation, Run, Test};
use crate::checker::{View, read, stable_offset};
use crate::fault::replica_directory;
use crate::values::millis;
use crate::{Error, Verdict};

const WAIT_LIMIT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How many of the latest events a failure shows.
const SHOWN_EVENTS: usize = 15;

impl Run<'_> {
    /// Returns what met the expectation, where that says more than the expectation does.
    pub(super) async fn expect(&mut self, measure: &Measure, test: &Test) -> Result<String, Error> {
        if let Measure::Verdict(topic) | Measure::Lost(topic) | Measure::Duplicated(topic) = measure {
            let verdict = self.verdict(topic).await?;
            let is_met = match measure {
                Measure::Verdict(_) => verdict.is_clean(),
                Measure::Duplicated(_) => test.accepts(&verdict.duplicated.len().to_string()),
                _ => test.accepts(&verdict.lost.len().to_string()),
            };
            return if is_met { Ok(verdict.to_string()) } else { Err(self.unmet(&format!("\n{verdict}")).await) };
        }
        // The answer to an earlier step cannot change, and that step has shown it.
        let is_answer = matches!(measure, Measure::Write | Measure::Answer(_) | Measure::Batches | Measure::Consumed);
        let deadline = Instant::now() + WAIT_LIMIT;
        loop {
            let found = self.measure(measure).await?;
            let met = found.iter().flat_map(|found| found.lines().rev()).find(|line| test.accepts(line));
            match (met, test) {
                (Some(_), Test::Is(_)) => return Ok(String::new()),
                (Some(_), _) if is_answer || matches!(measure, Measure::Records(_)) => return Ok(String::new()),
                (Some(line), _) if matches!(measure, Measure::Paused(_)) => return Ok(format!("{line} ms")),
                (Some(line), _) => return Ok(line.to_owned()),
                (None, _) if !is_answer && Instant::now() < deadline => sleep(POLL_INTERVAL).await,
                (None, _) if *measure == Measure::Events => return Err(self.unmet("no such event").await),
                (None, _) => return Err(self.unmet(found.as_deref().unwrap_or("no answer")).await),
            }
        }
    }

    /// Stops the topic's loads, and returns its verdict.
    async fn verdict(&mut self, topic: &str) -> Result<Verdict, Error> {
        let topic = self.topics.get_mut(topic).expect("the parser has seen it created");
        for load in topic.loads.drain(..) {
            load.finish().await;
        }
        topic.ledger.audit(self.cluster).await
    }

    /// Returns the measured value, or `None` while it is unknown.
    async fn measure(&self, measure: &Measure) -> Result<Option<String>, Error> {
        let evidence = match measure {
            Measure::Leader(partition)
            | Measure::Replicas(partition)
            | Measure::Isr(partition)
            | Measure::HighWatermark(partition)
            | Measure::LogStart(partition)
            | Measure::LogEnd(partition, _)
            | Measure::StableOffset(partition)
            | Measure::Records(partition)
            | Measure::Segments(partition)
            | Measure::LeaderEpoch(partition)
            | Measure::Readable(partition, _) => self.cluster.evidence(partition).await?,
            Measure::Explanation(partition) => self.cluster.evidence_with_owner(partition).await?,
            Measure::Write => return Ok(Some(self.last_write.clone())),
            Measure::Answer(producer) => return Ok(Some(self.producers[producer].answer().to_owned())),
            Measure::Events => return Ok(Some(self.events().await.join("\n"))),
            Measure::Assigned(member) => return Ok(Some(self.members[member].partitions().to_string())),
            Measure::Paused(member) => {
                let pause = timeout(WAIT_LIMIT, self.members[member].longest_pause()).await;
                return Ok(Some(pause.map_or("it gets no records".to_owned(), |pause| millis(pause).to_string())));
            }
            Measure::Lag(group) => return Ok(self.lag(group).await.map(|lag| lag.to_string())),
            Measure::Batches => return Ok(Some(self.last_batches.to_string())),
            Measure::Consumed => return Ok(Some(self.last_consumed.clone())),
            Measure::Committed(group, partition) => {
                let offsets = self.cluster.admin().describe_group(group).await.map(|it| it.offsets).unwrap_or_default();
                let offset = offsets.iter().find(|it| it.partition == *partition).and_then(|it| it.committed);
                return Ok(offset.map(|offset| offset.to_string()));
            }
            Measure::Members(group, occupation) => {
                return Ok(self.count_members(group, *occupation).await.map(|count| count.to_string()));
            }
            Measure::NewTerms => {
                let first = self.first_term.unwrap_or_default();
                return Ok(self.cluster.quorum().await.map(|quorum| (quorum.leader_epoch - first).to_string()));
            }
            Measure::CurrentVoters => {
                return Ok(self.cluster.quorum().await.map(|quorum| {
                    let voters = quorum.current_voters.iter();
                    voters.filter(|voter| voter.log_end_offset >= quorum.high_watermark).count().to_string()
                }));
            }
            Measure::Faults => {
                let history = self.cluster.fault_history().into_iter();
                let lines = history.map(|record| format!("{}: {}", record.fault, record.message));
                return Ok(Some(lines.collect::<Vec<_>>().join("\n")));
            }
            Measure::Verdict(_) | Measure::Lost(_) | Measure::Duplicated(_) => None,
        };
        let Some(evidence) = evidence else { return Ok(None) };
        let state = &evidence.report.state;
        let replica = |id| evidence.replicas.get(&id);
        Ok(match measure {
            Measure::Leader(_) => Some(sorted(state.leader.map(|id| id.0))),
            Measure::Replicas(_) => Some(sorted(state.replicas.iter().map(|id| id.0))),
            Measure::Isr(_) => Some(sorted(state.isr.iter().map(|id| id.0))),
            Measure::HighWatermark(_) => evidence.explain().high_watermark.map(|offset| offset.to_string()),
            Measure::LogStart(_) => state.leader.and_then(replica).map(|leader| leader.log_start.to_string()),
            Measure::LogEnd(_, broker) => replica(NodeId(*broker)).map(|replica| replica.log_end.offset.to_string()),
            Measure::StableOffset(_) => stable_offset(self.cluster, &evidence).await.map(|offset| offset.to_string()),
            Measure::Readable(_, isolation) => {
                let mut count = 0_u64;
                read(self.cluster, &evidence, 0, View::Consumer(*isolation), |_| count += 1)
                    .await
                    .map(|()| count.to_string())
            }
            Measure::Records(_) => {
                let mut found = Vec::new();
                let view = View::Consumer(IsolationLevel::ReadUncommitted);
                let reading = read(self.cluster, &evidence, 0, view, |record| {
                    found.push(record_text(record.key.as_deref(), record.value.as_deref()));
                });
                reading.await.map(|()| records_text(&found))
            }
            Measure::Segments(partition) => state.leader.and_then(|leader| {
                let files = replica_directory(self.cluster.node(leader.0).ok()?, partition).read_dir().ok()?.flatten();
                Some(files.filter(|file| file.path().extension().is_some_and(|it| it == "log")).count().to_string())
            }),
            Measure::LeaderEpoch(_) => Some(state.leader_epoch.to_string()),
            _ => Some(evidence.explain().to_string()),
        })
    }

    /// Counts the members that the coordinator knows, which leaves out one that is still joining.
    async fn count_members(&self, group: &str, occupation: Occupation) -> Option<usize> {
        let group = self.cluster.admin().describe_group(group).await.ok().filter(|group| group.state == "Stable")?;
        Some(group.members.iter().filter(|it| it.partitions.is_empty() == (occupation == Occupation::Idle)).count())
    }

    async fn lag(&self, group: &str) -> Option<i64> {
        let offsets = self.cluster.admin().describe_group(group).await.ok()?.offsets;
        // Members begin at the start, so one that has committed nothing has everything before it.
        let lags = offsets.iter().map(|offset: &GroupOffset| offset.lag().or(offset.end));
        lags.sum::<Option<i64>>().filter(|_| !offsets.is_empty())
    }

    async fn events(&self) -> Vec<String> {
        let answers = self.cluster.ask_all(Query::Events(EventsQuery::default())).await.into_iter();
        let pages = answers.filter_map(|answer| if let Ok(Answer::Events(page)) = answer { Some(page) } else { None });
        pages.max_by_key(|page| page.latest).iter().flat_map(|page| &page.events).map(ToString::to_string).collect()
    }

    async fn unmet(&self, found: &str) -> Error {
        let events = self.events().await;
        let latest = events[events.len().saturating_sub(SHOWN_EVENTS)..].join("\n  ");
        Error::Unavailable(format!("the expectation is not met; found: {found}\nThe latest events:\n  {latest}"))
    }
}

impl Test {
    fn accepts(&self, found: &str) -> bool {
        match self {
            Self::Is(value) => found == value,
            Self::Has(text) => found.contains(text),
            Self::Below(limit) => found.parse().is_ok_and(|found: i64| found < *limit),
            Self::Above(limit) => found.parse().is_ok_and(|found: i64| found > *limit),
        }
    }
}

/// Returns a set of brokers, as an expectation spells it.
pub(super) fn sorted(ids: impl IntoIterator<Item = i32>) -> String {
    let mut ids = Vec::from_iter(ids);
    ids.sort_unstable();
    if ids.is_empty() { "none".to_owned() } else { ids.iter().map(i32::to_string).collect::<Vec<_>>().join(",") }
}

//! The wording of what an explanation says about transactions.

use std::time::Duration;

use super::sentences::{count, roughly, verb};
use super::transaction::Ownership;
use super::{AbortFacts, Evidence, Explanation, TransactionFacts, TransactionStanding};
use crate::ProducerId;
use crate::display::{Excerpt, List};

/// A sentence names at most this many transactions.
const NAMED_ABORTS: usize = 5;

impl Evidence {
    pub(super) fn about_transaction(&self, facts: &Explanation) -> Option<String> {
        let transaction = facts.transaction.as_ref()?;
        let stable = facts.last_stable_offset?;
        let TransactionFacts { producer_id, producer_epoch, first_offset, others_open, .. } = *transaction;
        let name = name(transaction.transactional_id.as_deref(), producer_id, producer_epoch);
        let mut text = vec![match facts.high_watermark? - stable {
            ..=0 => format!(
                "The last stable offset is {stable}, like the high watermark. \
                 The transaction of {name} will hold it at offset {}.",
                first_offset.max(stable)
            ),
            behind => format!(
                "The last stable offset is {stable}, which is {behind} below the high watermark, and read_committed \
                 consumers wait there. The transaction of {name} holds it."
            ),
        }];
        let age = roughly(Duration::from_millis(transaction.age_ms));
        text.push(format!("It began {age} ago, and first wrote here at offset {first_offset}."));
        text.extend(self.about_its_end(transaction));
        if others_open > 0 {
            let are = verb(others_open, "is", "are");
            text.push(format!("{} {are} open in this partition.", count(others_open, "later transaction")));
        }
        Some(text.join(" "))
    }

    fn about_its_end(&self, transaction: &TransactionFacts) -> Option<String> {
        let sentence = match transaction.standing {
            TransactionStanding::Ongoing => {
                let timeout = roughly(Duration::from_millis(transaction.timeout_ms?));
                return Some(match transaction.times_out_in_ms? {
                    0 => format!("Its timeout of {timeout} has passed, so its coordinator is about to abort it."),
                    left => format!(
                        "Unless its producer ends it first, its coordinator aborts it in {}, at its timeout of {timeout}.",
                        roughly(Duration::from_millis(left))
                    ),
                });
            }
            TransactionStanding::Committing => "It is committed, and its marker is on its way from the coordinator.",
            TransactionStanding::Aborting => "It is aborted, and its marker is on its way from the coordinator.",
            TransactionStanding::MarkerWritten => {
                "Its marker is in the leader's log, and ends it once the high watermark has passed that."
            }
            TransactionStanding::Hidden => {
                "Its coordinator will end it. To see more, you need Describe on its transactional id."
            }
            TransactionStanding::Hanging => {
                "It hangs: no coordinator knows of it. The leader aborts it once it is older than \
                 transaction.max.timeout.ms, and `highwater transaction abort` does so at once."
            }
            TransactionStanding::Ended => "It has just ended.",
            TransactionStanding::Unknown if self.ownership == Ownership::NotAsked => return None,
            TransactionStanding::Unknown => {
                "What will end it is unknown, because its coordinator may be down or the leader may have changed."
            }
        };
        Some(sentence.to_owned())
    }
}

pub(super) fn about_aborts(aborted: &[AbortFacts]) -> Option<String> {
    let named = aborted.iter().take(NAMED_ABORTS);
    let mut names: Vec<_> =
        named.map(|it| name(it.transactional_id.as_deref(), it.producer_id, it.producer_epoch)).collect();
    if aborted.len() > NAMED_ABORTS {
        names.push(format!("{} more", aborted.len() - NAMED_ABORTS));
    }
    Some(match names.split_last()? {
        (only, []) => format!("That election aborted the transaction of {only}, since it may have lost part of it."),
        (last, others) => format!(
            "That election aborted the transactions of {} and {last}, since it may have lost parts of them.",
            List(others)
        ),
    })
}

fn name(transactional_id: Option<&str>, producer: ProducerId, epoch: i16) -> String {
    match transactional_id {
        Some(id) => format!("{} (producer {producer}, epoch {epoch})", Excerpt(id)),
        None => format!("producer {producer} (epoch {epoch})"),
    }
}

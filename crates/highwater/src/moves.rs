//! What `highwater broker drain` and `highwater cluster rebalance` share: the plan, the progress and the outcome.

use clap::Args;
use highwater_client::Admin;
use highwater_lab::internal::parse_byte_rate;
use highwater_metadata::display::Count;
use highwater_metadata::{MoveGoal, MoveOperation, MoveState, PartitionMove};
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::output::{Progress, cell, remark, show, table};
use crate::signals::interruption;

#[derive(Args)]
pub struct MoveOptions {
    /// List the moves, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The bytes per second that each broker may send, and receive, for the moves, such as 50MB. `none` lifts the limit
    #[arg(long, value_name = "RATE", value_parser = rate)]
    throttle: Option<u64>,
    /// Return once it has started
    #[arg(long)]
    no_wait: bool,
    /// Stop it, and take back the moves that are under way. A drained broker may get replicas again
    #[arg(long, visible_alias = "undo", conflicts_with_all = ["dry_run", "throttle", "no_wait"])]
    cancel: bool,
}

impl MoveOptions {
    pub async fn run(self, admin: &Admin, goal: MoveGoal, json: bool) -> Result<(), Failure> {
        if self.cancel {
            return cancel(admin, goal, json).await;
        }
        if self.dry_run {
            return show_plan(&admin.plan_moves(goal).await?, json);
        }
        let mut operation = admin.start_moves(goal, self.throttle).await?;
        if !self.no_wait {
            operation = tokio::select! {
                ended = wait(admin, &operation) => ended?,
                _ = interruption() => {
                    let command = command(goal);
                    let advice = format!("`{command}` waits for it again, and `{command} --cancel` stops it");
                    return Err(Failure::Refused(format!("interrupted, but {goal} goes on: {advice}")));
                }
            };
        }
        if operation.state == MoveState::Cancelled {
            return Err(Failure::Refused(format!("{goal} was cancelled: {}", progress_text(&operation))));
        }
        show(json, &to_json(&operation), |_| outcome_text(&operation))
    }
}

/// Returns the public form of an operation.
pub fn to_json(operation: &MoveOperation) -> Value {
    let MoveOperation { goal, state, throttle, total, moving, waiting, obstacle } = operation;
    let (kind, broker) = match goal {
        MoveGoal::Drain { broker } => ("drain", Some(broker)),
        MoveGoal::Rebalance => ("rebalance", None),
    };
    json!({
        "operation": kind, "broker": broker, "state": state, "throttle": throttle, "partitions": total,
        "moved": operation.moved(), "moving": moving, "waiting": waiting, "obstacle": obstacle,
    })
}

pub fn progress_text(operation: &MoveOperation) -> String {
    let text = format!("{} of {} moved", operation.moved(), Count(operation.total as i64, "partition"));
    match &operation.obstacle {
        Some(obstacle) => format!("{text}; waiting, because {obstacle}"),
        None => text,
    }
}

async fn wait(admin: &Admin, started: &MoveOperation) -> Result<MoveOperation, Failure> {
    // The total can change, so the bar counts thousandths.
    let mut progress = Progress::new(1000);
    let report = |operation: &MoveOperation| {
        if let Some(done) = (operation.moved() * 1000).checked_div(operation.total) {
            progress.report(done as u64, progress_text(operation));
        }
    };
    let outcome = admin.await_moves(started.goal, report).await;
    if outcome.as_ref().is_err_and(highwater_client::Error::is_retriable) {
        remark(format_args!(
            "The controller goes on with {}; `{}` waits for it again.",
            started.goal,
            command(started.goal)
        ));
    }
    Ok(outcome?)
}

async fn cancel(admin: &Admin, goal: MoveGoal, json: bool) -> Result<(), Failure> {
    let before = admin.describe_moves().await?.operation(goal).map(|operation| operation.state);
    admin.cancel_moves(goal).await?;
    let (changed, text) = match (goal, before) {
        (MoveGoal::Drain { broker }, Some(MoveState::Running | MoveState::Done)) => {
            (true, format!("Broker {broker} may get replicas again. `highwater cluster rebalance` gives it its share."))
        }
        (MoveGoal::Drain { broker }, _) => (false, format!("Broker {broker} is not drained.")),
        (MoveGoal::Rebalance, Some(MoveState::Running)) => (true, "The rebalance is cancelled.".to_owned()),
        (MoveGoal::Rebalance, _) => (false, "No rebalance is under way.".to_owned()),
    };
    show(json, &json!({ "cancelled": changed }), |_| text)
}

fn show_plan(plan: &[PartitionMove], json: bool) -> Result<(), Failure> {
    let copies: usize = plan.iter().map(|step| step.added().count()).sum();
    let new_leaders = plan.iter().filter(|step| step.from.first() != step.to.first()).count();
    let moves = plan.iter().map(|it| json!({ "topic": it.topic, "partition": it.index, "from": it.from, "to": it.to }));
    let result = json!({ "moves": Vec::from_iter(moves), "replicas_copied": copies, "leaders_changed": new_leaders });
    show(json, &result, |_| {
        if plan.is_empty() {
            return "Nothing would move.".to_owned();
        }
        let rows = plan.iter().map(|it| [format!("{}/{}", it.topic, it.index), cell(&it.from), cell(&it.to)]);
        format!(
            "{}\n\nThis would copy {}, and change {}.",
            table(["PARTITION", "FROM", "TO"], rows),
            Count(copies as i64, "replica"),
            Count(new_leaders as i64, "preferred leader")
        )
    })
}

fn outcome_text(operation: &MoveOperation) -> String {
    let partitions = Count(operation.total as i64, "partition");
    match (operation.goal, operation.state) {
        (goal, MoveState::Running) => {
            format!("Started {goal}, with {partitions} to move. `highwater broker list` shows its progress.")
        }
        (MoveGoal::Drain { broker }, _) => format!(
            "Broker {broker} is drained: {partitions} moved. To retire it, stop it and run `highwater broker remove {broker}`."
        ),
        (MoveGoal::Rebalance, _) => format!("The cluster is balanced: {partitions} moved."),
    }
}

fn command(goal: MoveGoal) -> String {
    match goal {
        MoveGoal::Drain { broker } => format!("highwater broker drain {broker}"),
        MoveGoal::Rebalance => "highwater cluster rebalance".to_owned(),
    }
}

/// Parses bytes per second. `none` gives 0.
fn rate(text: &str) -> Result<u64, String> {
    if text.trim().eq_ignore_ascii_case("none") { Ok(0) } else { parse_byte_rate(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_may_have_a_unit_and_is_never_zero_by_accident() {
        let parsed = ["500", "1.5MB", "2 MiB/s", "3k", "None"].map(|text| rate(text).unwrap());
        assert_eq!(parsed, [500, 1_500_000, 2 << 20, 3000, 0]);
        assert!(["", "0", "0.1", "-1", "MB", "nan", "1e30", "5 apples"].iter().all(|bad| rate(bad).is_err()));
    }
}

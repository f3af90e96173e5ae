//! Draining brokers and rebalancing the cluster. These use Highwater's private API, and may change in any release.

use std::time::Duration;

use highwater_metadata::query::{AlterMoves, Answer, MovesReport, Query, QueryError, Response};
use highwater_metadata::{MoveAction, MoveGoal, MoveOperation, MoveState, PartitionMove};

use super::Admin;
use crate::cluster::Topics;
use crate::connection::Connection;
use crate::error::{Error, ErrorCode};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

#[doc(hidden)]
impl Admin {
    /// Returns what each broker holds, and the latest drains and rebalance.
    pub async fn describe_moves(&self) -> Result<MovesReport, Error> {
        let attempt =
            || self.cluster.ask_any(|connection| async move { call(&connection, Query::Moves, "brokers").await });
        self.cluster.retry("describing the brokers", attempt).await
    }

    /// Starts a drain or a rebalance, which the controller then carries out by itself. If it is already running, this
    /// only sets its `throttle`, in bytes per second: `None` keeps it, and 0 lifts it.
    pub async fn start_moves(&self, goal: MoveGoal, throttle: Option<u64>) -> Result<MoveOperation, Error> {
        let report = self.alter_moves(goal, MoveAction::Start { throttle }).await?;
        report.operation(goal).cloned().ok_or_else(|| Error::left_out(goal))
    }

    /// Returns the moves that [`Self::start_moves`] would make, or its refusal.
    pub async fn plan_moves(&self, goal: MoveGoal) -> Result<Vec<PartitionMove>, Error> {
        Ok(self.alter_moves(goal, MoveAction::Plan).await?.plan)
    }

    /// Stops a drain or a rebalance, if there is one. A drained broker may get replicas again.
    pub async fn cancel_moves(&self, goal: MoveGoal) -> Result<(), Error> {
        self.alter_moves(goal, MoveAction::Cancel).await.map(drop)
    }

    /// Waits until the operation is done or cancelled, for however long that takes. It fails if no broker answers.
    pub async fn await_moves(
        &self,
        goal: MoveGoal,
        mut on_progress: impl FnMut(&MoveOperation),
    ) -> Result<MoveOperation, Error> {
        loop {
            // This learns of new brokers before the known ones are gone.
            self.cluster.retry("waiting for the moves", || self.cluster.refresh(Topics::NONE)).await?;
            let report = self.describe_moves().await?;
            // A broker that is behind may still show an earlier operation with this goal.
            if report.is_current {
                let unknown = || Error::Refused {
                    code: ErrorCode::NO_REASSIGNMENT_IN_PROGRESS,
                    subject: goal.to_string(),
                    message: Some("it was never started, or its broker has been removed".to_owned()),
                };
                let operation = report.operation(goal).ok_or_else(unknown)?;
                on_progress(operation);
                if operation.state != MoveState::Running {
                    return Ok(operation.clone());
                }
            } else {
                self.cluster.rotate();
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    async fn alter_moves(&self, goal: MoveGoal, action: MoveAction) -> Result<MovesReport, Error> {
        let query =
            &Query::AlterMoves(AlterMoves { goal, action, timeout_ms: self.controller_timeout().unsigned_abs() });
        let attempt = || async move {
            self.cluster.refresh(Topics::NONE).await?;
            let target = self.cluster.preferred().expect("a broker has just answered");
            call(&self.cluster.connect(&target).await?, query.clone(), &goal.to_string()).await
        };
        self.cluster.retry("asking the controller", attempt).await
    }
}

async fn call(connection: &Connection, query: Query, subject: &str) -> Result<MovesReport, Error> {
    let response = Response::from_json(&connection.call_private(&query.into_json()).await?).map_err(Error::protocol)?;
    let refused = |code, message| Error::Refused { code, subject: subject.to_owned(), message: Some(message) };
    match response.result {
        Ok(Answer::Moves(report)) => Ok(report),
        Ok(_) => Err(Error::left_out(subject)),
        Err(QueryError::NotReady) => Err(Error::refused(ErrorCode::BROKER_NOT_AVAILABLE, connection.address())),
        Err(QueryError::Refused { code, problem }) => {
            Err(refused(ErrorCode::from_wire(code).unwrap_or(ErrorCode::INVALID_REQUEST), problem))
        }
        Err(QueryError::Malformed { .. }) => {
            Err(refused(ErrorCode::UNSUPPORTED_VERSION, format!("{} runs an earlier release", connection.address())))
        }
        Err(other) => Err(Error::protocol(other)),
    }
}

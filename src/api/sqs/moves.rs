//! The message move tasks, which are redrives that run in the background.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::skip_serializing_none;

use super::{Call, Fault, Kind, Result, reply, required, within};
use crate::{
    dead_letters::{Move, MoveState},
    error::{Code, Error},
};

/// The fields of all three actions.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Input {
    source_arn: Option<String>,
    destination_arn: Option<String>,
    max_number_of_messages_per_second: Option<i64>,
    max_results: Option<i64>,
    task_handle: Option<String>,
}

#[skip_serializing_none]
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct TaskView {
    task_handle: Option<String>,
    status: &'static str,
    source_arn: String,
    destination_arn: Option<String>,
    max_number_of_messages_per_second: Option<u32>,
    approximate_number_of_messages_moved: usize,
    approximate_number_of_messages_to_move: usize,
    failure_reason: Option<String>,
    started_timestamp: i64,
}

/// It names the source too, which is what a grant is checked for.
fn handle_of(task: &Move) -> String {
    format!("{}/{}", task.id, &*task.source)
}

fn fault(error: Error) -> Fault {
    match error.code {
        Code::QueueNotFound | Code::MessageNotFound => Kind::ResourceNotFoundException.with(error.detail),
        Code::TopologyConflict => Kind::UnsupportedOperation.with(error.detail),
        _ => error.into(),
    }
}

impl Call<'_> {
    pub(super) async fn start_move(&self, input: Input) -> Result<Response> {
        let source = Self::name_in("SourceArn", input.source_arn.as_deref())?;
        let destination = input.destination_arn.as_deref().filter(|arn| !arn.is_empty());
        let destination = destination.map(|arn| Self::name_in("DestinationArn", Some(arn))).transpose()?;
        let rate = within("MaxNumberOfMessagesPerSecond", input.max_number_of_messages_per_second, 1, 500)?;
        let task = self.context.start_move(self.broker(), source, destination, rate).await.map_err(fault)?;
        reply(&json!({ "TaskHandle": handle_of(&task) }))
    }

    pub(super) async fn list_moves(&self, input: Input) -> Result<Response> {
        let source = Self::name_in("SourceArn", input.source_arn.as_deref())?;
        let max = within("MaxResults", input.max_results, 1, 10)?.unwrap_or(1);
        self.context.find_queue(self.broker(), &source).await.map_err(fault)?;
        let tasks = self.context.moves(self.broker(), &source, None).await.map_err(fault)?;
        let view = |task: Move| TaskView {
            task_handle: (task.state == MoveState::Running).then(|| handle_of(&task)),
            status: match task.state {
                MoveState::Running => "RUNNING",
                MoveState::Completed => "COMPLETED",
                MoveState::Cancelling => "CANCELLING",
                MoveState::Cancelled => "CANCELLED",
                MoveState::Failed => "FAILED",
            },
            source_arn: self.arn_of(&task.source),
            destination_arn: task.destination.map(|name| self.arn_of(&name)),
            max_number_of_messages_per_second: task.rate,
            approximate_number_of_messages_moved: task.moved,
            approximate_number_of_messages_to_move: task.total,
            failure_reason: task.failure,
            started_timestamp: task.id.time().as_millisecond(),
        };
        reply(&json!({ "Results": tasks.into_iter().take(max as usize).map(view).collect::<Vec<_>>() }))
    }

    pub(super) async fn cancel_move(&self, input: Input) -> Result<Response> {
        let (handle, unknown) = (required("TaskHandle", input.task_handle)?, || {
            Kind::ResourceNotFoundException.with("There is no such task.")
        });
        let parsed = handle
            .split_once('/')
            .and_then(|(id, source)| Some((id.parse().ok()?, crate::message::QueueName::new(source).ok()?)));
        let (id, source) = parsed.ok_or_else(unknown)?;
        let tasks = self.context.moves(self.broker(), &source, Some(id)).await.map_err(fault)?;
        let task = tasks.into_iter().find(|task| task.id == id).ok_or_else(unknown)?;
        match task.state {
            MoveState::Cancelling | MoveState::Cancelled => {
                reply(&json!({ "ApproximateNumberOfMessagesMoved": task.moved }))
            }
            _ => Err(Kind::UnsupportedOperation.with("Only a running task can be cancelled.")),
        }
    }
}

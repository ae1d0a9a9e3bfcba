//! The message move tasks, which are redrives that run in the background.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_with::skip_serializing_none;

use super::{Call, Fault, Kind, Result, reply, required, within};
use crate::{
    dead_letters::{Move, MoveSource, MoveState},
    error::{Code, Error, quoted},
    gateway::MoveOptions,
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
    status: String,
    source_arn: String,
    destination_arn: Option<String>,
    max_number_of_messages_per_second: Option<u32>,
    approximate_number_of_messages_moved: usize,
    approximate_number_of_messages_to_move: usize,
    failure_reason: Option<String>,
    started_timestamp: i64,
}

/// It names the source too, which is what a grant is checked for.
fn handle_of(task: &Move, source: &str) -> String {
    format!("{}/{source}", task.id)
}

fn no_such_task() -> Fault {
    Kind::ResourceNotFoundException.with("There is no such task.")
}

fn fault(error: Error) -> Fault {
    match error.code {
        Code::QueueNotFound | Code::MessageNotFound => Kind::ResourceNotFoundException.with(error.detail),
        Code::RedriveNotFound => no_such_task(),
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
        let options = MoveOptions { destination, rate };
        let task = self.context.start_move(self.broker(), source.clone(), options).await.map_err(fault)?;
        reply(&json!({ "TaskHandle": handle_of(&task, &source) }))
    }

    pub(super) async fn list_moves(&self, input: Input) -> Result<Response> {
        let source = Self::name_in("SourceArn", input.source_arn.as_deref())?;
        let max = within("MaxResults", input.max_results, 1, 10)?.unwrap_or(1);
        self.context.find_queue(self.broker(), &source).await.map_err(fault)?;
        let tasks =
            self.context.moves(self.broker(), &MoveSource::Holder(source.clone()), None).await.map_err(fault)?.moves;
        let view = |task: Move| TaskView {
            task_handle: (task.state == MoveState::Running).then(|| handle_of(&task, &source)),
            status: task.state.name().to_uppercase(),
            source_arn: self.arn_of(&source),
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
        let handle = required("TaskHandle", input.task_handle)?;
        let parsed = handle
            .split_once('/')
            .and_then(|(id, source)| Some((id.parse().ok()?, crate::message::QueueName::new(source).ok()?)));
        let (id, source) =
            parsed.ok_or_else(|| Fault::parameter("TaskHandle", quoted(&handle), "It is not the handle of a task."))?;
        let task = self.context.cancel_move(self.broker(), &MoveSource::Holder(source), id).await.map_err(fault)?;
        match task.state {
            MoveState::Cancelling | MoveState::Cancelled => {
                reply(&json!({ "ApproximateNumberOfMessagesMoved": task.moved }))
            }
            _ => Err(Kind::UnsupportedOperation.with("Only a running task can be cancelled.")),
        }
    }
}

use super::{CHANGE_ERRORS, Empty, declared, subject};
use crate::{
    api::{
        http::{
            BrokerQuery,
            input::{BATCH, Input, Params},
            operation::Operation,
            output::Reply,
        },
        model::schedules::{ScheduleList, ScheduleListQuery, ScheduleSettings, ScheduleView},
    },
    error::{Code, Result},
    gateway::{Listing, Paging, RequestContext},
    message::NameFilter,
};

pub fn operations() -> Vec<Operation> {
    let changing = |operation: Operation| operation.errors(&[Code::ScheduleNotFound]).errors(CHANGE_ERRORS);
    vec![
        Operation::new("GET /v1/schedules", "listSchedules", list)
            .summary("List the schedules", "Those of the config and the catalog.")
            .success(200, "One page of them."),
        Operation::new("GET /v1/schedules/{schedule}", "getSchedule", get)
            .summary("Get a schedule", "With its next five times, and the outcome of its last.")
            .success(200, "The schedule.")
            .errors(&[Code::ScheduleNotFound]),
        Operation::new("PUT /v1/schedules/{schedule}", "putSchedule", put)
            .summary(
                "Create or replace a schedule",
                "It takes `manage` on the schedule and `publish` on the destination, and runs while this token has both. \
                 Repeating it changes nothing. The message has no `idempotency_key` or `deliver_at`, and at most 64 KiB.",
            )
            .success(200, "It existed.")
            .success(201, "It is new.")
            .errors(CHANGE_ERRORS),
        changing(Operation::new("DELETE /v1/schedules/{schedule}", "deleteSchedule", delete))
            .summary("Delete a schedule", "The messages that it has published stay.")
            .success(200, "It is gone."),
        changing(Operation::new("POST /v1/schedules/{schedule}/pause", "pauseSchedule", pause))
            .summary("Pause a schedule", "What would have occurred during the pause is never published.")
            .success(200, "The schedule."),
        changing(Operation::new("POST /v1/schedules/{schedule}/resume", "resumeSchedule", resume))
            .summary("Resume a schedule", "It also takes `publish` on the destination.")
            .success(200, "The schedule."),
    ]
}

async fn list(context: RequestContext, input: Params<ScheduleListQuery>) -> Result<Reply<ScheduleList<ScheduleView>>> {
    let ScheduleListQuery { broker, prefix, contains, max, cursor } = input.query()?;
    let paging = Paging { max, max_bytes: usize::MAX, cursor: &cursor };
    let Listing { items, total, next, .. } =
        context.schedules(&broker, NameFilter::new(prefix, &contains), paging).await?;
    Ok(Reply::ok(&ScheduleList { schedules: items.iter().map(Into::into).collect(), next, total }))
}

async fn get(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ScheduleView>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&(&context.schedule(&broker, &name).await?).into()))
}

async fn put(
    context: RequestContext,
    input: Input<BATCH, BrokerQuery, ScheduleSettings>,
) -> Result<Reply<ScheduleView>> {
    let BrokerQuery { broker } = input.query()?;
    let schedule = input.json()?.into_schedule(&input.name()?)?;
    let (state, is_new) = context.put_schedule(&broker, schedule).await?;
    declared(is_new, &(&state).into())
}

async fn delete(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<Empty>> {
    let (broker, name) = subject(input).await?;
    context.delete_schedule(&broker, &name).await?;
    Ok(Reply::ok(&Empty {}))
}

async fn pause(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ScheduleView>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&(&context.set_schedule_paused(&broker, &name, true).await?).into()))
}

async fn resume(context: RequestContext, input: Params<BrokerQuery>) -> Result<Reply<ScheduleView>> {
    let (broker, name) = subject(input).await?;
    Ok(Reply::ok(&(&context.set_schedule_paused(&broker, &name, false).await?).into()))
}

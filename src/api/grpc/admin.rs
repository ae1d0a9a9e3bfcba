use tonic::{Request, Status};

use super::{
    MAX_RESPONSE_BYTES, Reply, Service,
    consume::received,
    dead::{page_message, redrive_message, removed},
    find::findings_message,
    gateway_status::status_message,
    messages::{changed, dead_filter, message_status, search},
    nonzero,
    schedules::{schedule, schedule_message, schedule_request},
    topology::{self, binding, binding_message, definition_message, exchange_message, given, queue_message},
    unpack,
};
use crate::{
    api::sqs::native_attributes,
    consume::Unblock,
    error::Result,
    gateway::{
        BulkAction, BulkLimit, BulkRequest, DeadPaging, ExportPage, FindRequest, GroupFilter, Listing, MoveOptions,
        Moves, Paging, PurgeOutcome, QueueFilter, Search, exchange_name,
    },
    journal::{FoundMessage, Imported},
    message::NameFilter,
    proto::{
        self,
        v1::{self, *},
    },
    topology::Exchange,
};

#[tonic::async_trait]
impl v1::admin_service_server::AdminService for Service {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GetStatusResponse> {
        let (context, request) = unpack(request);
        Ok(status_message(context.status(&request.broker).await?).into())
    }

    async fn drain(&self, request: Request<DrainRequest>) -> Reply<DrainResponse> {
        Ok(DrainResponse { status: Some(status_message(unpack(request).0.drain(true).await?)) }.into())
    }

    async fn resume(&self, request: Request<ResumeRequest>) -> Reply<ResumeResponse> {
        Ok(ResumeResponse { status: Some(status_message(unpack(request).0.drain(false).await?)) }.into())
    }

    async fn forget_replica(&self, request: Request<ForgetReplicaRequest>) -> Reply<ForgetReplicaResponse> {
        let (context, ForgetReplicaRequest { node }) = unpack(request);
        Ok(ForgetReplicaResponse { status: Some(status_message(context.forget_replica(&node).await?)) }.into())
    }

    async fn export_journal(&self, request: Request<ExportJournalRequest>) -> Reply<ExportJournalResponse> {
        let (context, ExportJournalRequest { cursor }) = unpack(request);
        let ExportPage { lines, next } = context.export_journal(&cursor).await?;
        Ok(ExportJournalResponse { lines, next: next.unwrap_or_default() }.into())
    }

    async fn import_journal(&self, request: Request<ImportJournalRequest>) -> Reply<ImportJournalResponse> {
        let (context, ImportJournalRequest { lines }) = unpack(request);
        let Imported { added, present, keys_taken, .. } = context.import_journal(&lines).await?;
        Ok(ImportJournalResponse { added, present, keys_taken }.into())
    }

    async fn list_queues(&self, request: Request<ListQueuesRequest>) -> Reply<ListQueuesResponse> {
        let (context, ListQueuesRequest { broker, prefix, contains, max, cursor }) = unpack(request);
        let page = context
            .queues(&broker, QueueFilter { name: NameFilter::new(prefix, &contains), max: nonzero(max), cursor })
            .await?;
        let (queues, next) = (page.items.iter().map(queue_message).collect(), page.next.unwrap_or_default());
        Ok(ListQueuesResponse { queues, note: page.note.into(), next, total: page.total as u64 }.into())
    }

    async fn get_queue(&self, request: Request<GetQueueRequest>) -> Reply<GetQueueResponse> {
        let (context, GetQueueRequest { queue, broker }) = &unpack(request);
        Ok(GetQueueResponse { queue: Some(queue_message(&context.queue(broker, queue).await?)) }.into())
    }

    async fn declare_queue(&self, request: Request<DeclareQueueRequest>) -> Reply<DeclareQueueResponse> {
        let (context, request) = unpack(request);
        let (queue, change) = topology::declaration(&request)?;
        let change = native_attributes::checked_declaration(&context, &request.broker, &queue, change)?;
        let (state, created) = context.declare_queue(&request.broker, &queue, &change).await?;
        Ok(DeclareQueueResponse { queue: Some(queue_message(&state)), created }.into())
    }

    async fn update_queue(&self, request: Request<UpdateQueueRequest>) -> Reply<UpdateQueueResponse> {
        let (context, request) = unpack(request);
        let change =
            native_attributes::checked_update(&context, &request.broker, &request.queue, topology::change(&request)?)?;
        let state = context.update_queue(&request.broker, &request.queue, &change).await?;
        Ok(UpdateQueueResponse { queue: Some(queue_message(&state)) }.into())
    }

    async fn pause_queue(&self, request: Request<PauseQueueRequest>) -> Reply<PauseQueueResponse> {
        let (context, PauseQueueRequest { queue, broker }) = &unpack(request);
        Ok(PauseQueueResponse { queue: Some(queue_message(&context.set_paused(broker, queue, true).await?)) }.into())
    }

    async fn resume_queue(&self, request: Request<ResumeQueueRequest>) -> Reply<ResumeQueueResponse> {
        let (context, ResumeQueueRequest { queue, broker }) = &unpack(request);
        Ok(ResumeQueueResponse { queue: Some(queue_message(&context.set_paused(broker, queue, false).await?)) }.into())
    }

    async fn get_catalog(&self, request: Request<GetCatalogRequest>) -> Reply<GetCatalogResponse> {
        let (context, request) = unpack(request);
        let (vhost, catalog) = context.catalog(&request.broker)?;
        let response = GetCatalogResponse {
            vhost,
            queues: catalog.queues.iter().map(|queue| definition_message(queue, &request.broker)).collect(),
            exchanges: catalog.exchanges.iter().map(|exchange| exchange_message(exchange)).collect(),
            bindings: catalog.bindings.iter().map(|binding| binding_message(binding)).collect(),
            schedules: catalog
                .schedules
                .iter()
                .filter_map(|it| Some(schedule_request(it.schedule.as_ref()?, &request.broker)))
                .collect(),
        };
        Ok(response.into())
    }

    async fn list_schedules(&self, request: Request<ListSchedulesRequest>) -> Reply<ListSchedulesResponse> {
        let (context, ListSchedulesRequest { broker, prefix, contains, max, cursor }) = unpack(request);
        let paging = Paging { max: nonzero(max), max_bytes: MAX_RESPONSE_BYTES, cursor: &cursor };
        let page = context.schedules(&broker, NameFilter::new(prefix, &contains), paging).await?;
        let (schedules, next) = (page.items.iter().map(schedule_message).collect(), page.next.unwrap_or_default());
        Ok(ListSchedulesResponse { schedules, next, total: page.total as u64 }.into())
    }

    async fn get_schedule(&self, request: Request<GetScheduleRequest>) -> Reply<GetScheduleResponse> {
        let (context, GetScheduleRequest { name, broker }) = &unpack(request);
        Ok(GetScheduleResponse { schedule: Some(schedule_message(&context.schedule(broker, name).await?)) }.into())
    }

    async fn put_schedule(&self, request: Request<PutScheduleRequest>) -> Reply<PutScheduleResponse> {
        let (context, request) = unpack(request);
        let (state, created) = context.put_schedule(&request.broker.clone(), schedule(request)?).await?;
        Ok(PutScheduleResponse { schedule: Some(schedule_message(&state)), created }.into())
    }

    async fn delete_schedule(&self, request: Request<DeleteScheduleRequest>) -> Reply<DeleteScheduleResponse> {
        let (context, DeleteScheduleRequest { name, broker }) = &unpack(request);
        context.delete_schedule(broker, name).await?;
        Ok(DeleteScheduleResponse {}.into())
    }

    async fn pause_schedule(&self, request: Request<PauseScheduleRequest>) -> Reply<PauseScheduleResponse> {
        let (context, PauseScheduleRequest { name, broker }) = &unpack(request);
        let state = context.set_schedule_paused(broker, name, true).await?;
        Ok(PauseScheduleResponse { schedule: Some(schedule_message(&state)) }.into())
    }

    async fn resume_schedule(&self, request: Request<ResumeScheduleRequest>) -> Reply<ResumeScheduleResponse> {
        let (context, ResumeScheduleRequest { name, broker }) = &unpack(request);
        let state = context.set_schedule_paused(broker, name, false).await?;
        Ok(ResumeScheduleResponse { schedule: Some(schedule_message(&state)) }.into())
    }

    async fn delete_queue(&self, request: Request<DeleteQueueRequest>) -> Reply<DeleteQueueResponse> {
        let (context, DeleteQueueRequest { queue, broker }) = &unpack(request);
        Ok(DeleteQueueResponse { count: context.delete_queue(broker, queue).await? as u64 }.into())
    }

    async fn purge_queue(&self, request: Request<PurgeQueueRequest>) -> Reply<PurgeQueueResponse> {
        let (context, PurgeQueueRequest { queue, broker, all }) = &unpack(request);
        let PurgeOutcome { count, remaining, missed } = context.purge_queue(broker, queue, *all).await?;
        let (complete, detail) = (missed.is_none(), missed.map(|error| error.detail).unwrap_or_default());
        Ok(PurgeQueueResponse { count: count as u64, remaining: remaining as u64, complete, detail }.into())
    }

    async fn list_groups(&self, request: Request<ListGroupsRequest>) -> Reply<ListGroupsResponse> {
        let (context, ListGroupsRequest { queue, broker, state, prefix, contains, max, cursor }) = unpack(request);
        let filter = GroupFilter { state: given(&state).map(String::from), name: NameFilter::new(prefix, &contains) };
        let page = context.groups(&broker, &queue, filter, paging(max, &cursor)).await?;
        let (groups, next) =
            (page.groups.into_iter().map(topology::group_message).collect(), page.next.unwrap_or_default());
        Ok(ListGroupsResponse { groups, next, total: page.total as u64, complete: page.is_complete }.into())
    }

    async fn get_group(&self, request: Request<GetGroupRequest>) -> Reply<GetGroupResponse> {
        let (context, GetGroupRequest { queue, broker, group }) = unpack(request);
        let (group, message) = context.group(&broker, &queue, group).await?;
        Ok(GetGroupResponse { group: Some(topology::group_message(group)), message: Some(received(message)) }.into())
    }

    async fn retry_group(&self, request: Request<RetryGroupRequest>) -> Reply<RetryGroupResponse> {
        let (context, RetryGroupRequest { queue, broker, group, id }) = unpack(request);
        context
            .unblock_group(&broker, &queue, Unblock { group, id: given(&id).map(String::from), reject_for: None })
            .await?;
        Ok(RetryGroupResponse {}.into())
    }

    async fn reject_group(&self, request: Request<RejectGroupRequest>) -> Reply<RejectGroupResponse> {
        let (context, RejectGroupRequest { queue, broker, group, id, reason }) = unpack(request);
        let unblock = Unblock { group, id: given(&id).map(String::from), reject_for: Some(reason) };
        context.unblock_group(&broker, &queue, unblock).await?;
        Ok(RejectGroupResponse {}.into())
    }

    async fn list_exchanges(&self, request: Request<ListExchangesRequest>) -> Reply<ListExchangesResponse> {
        let (context, request) = unpack(request);
        let Listing { items, note, .. } = context.exchanges(&request.broker).await?;
        Ok(ListExchangesResponse { exchanges: items.iter().map(exchange_message).collect(), note: note.into() }.into())
    }

    async fn get_exchange(&self, request: Request<GetExchangeRequest>) -> Reply<GetExchangeResponse> {
        let (context, GetExchangeRequest { exchange, broker }) = &unpack(request);
        Ok(GetExchangeResponse { exchange: Some(exchange_message(&context.exchange(broker, exchange).await?)) }.into())
    }

    async fn declare_exchange(&self, request: Request<DeclareExchangeRequest>) -> Reply<DeclareExchangeResponse> {
        let (context, DeclareExchangeRequest { exchange, broker }) = unpack(request);
        let v1::Exchange { name, r#type, alternate, internal, broadcast, arguments } = exchange.unwrap_or_default();
        let alternate = given(&alternate).map(exchange_name).transpose().map_err(|error| error.at("alternate"))?;
        let exchange = Exchange::new(exchange_name(&name)?, given(&r#type), alternate, proto::headers(arguments)?);
        let mut exchange = Exchange { internal, ..exchange };
        let created = context.declare_exchange(&broker, &mut exchange, broadcast).await?;
        Ok(DeclareExchangeResponse { exchange: Some(exchange_message(&exchange)), created }.into())
    }

    async fn delete_exchange(&self, request: Request<DeleteExchangeRequest>) -> Reply<DeleteExchangeResponse> {
        let (context, request) = unpack(request);
        context.delete_exchange(&request.broker, &request.exchange).await?;
        Ok(DeleteExchangeResponse {}.into())
    }

    async fn list_bindings(&self, request: Request<ListBindingsRequest>) -> Reply<ListBindingsResponse> {
        let (context, request) = unpack(request);
        let Listing { items, note, .. } = context.bindings(&request.broker).await?;
        Ok(ListBindingsResponse { bindings: items.iter().map(binding_message).collect(), note: note.into() }.into())
    }

    async fn declare_binding(&self, request: Request<DeclareBindingRequest>) -> Reply<DeclareBindingResponse> {
        let (context, request) = unpack(request);
        context.set_binding(&request.broker, &binding(request.binding)?, true).await?;
        Ok(DeclareBindingResponse {}.into())
    }

    async fn delete_binding(&self, request: Request<DeleteBindingRequest>) -> Reply<DeleteBindingResponse> {
        let (context, request) = unpack(request);
        context.set_binding(&request.broker, &binding(request.binding)?, false).await?;
        Ok(DeleteBindingResponse {}.into())
    }

    async fn list_dead_letters(&self, request: Request<ListDeadLettersRequest>) -> Reply<ListDeadLettersResponse> {
        let (context, ListDeadLettersRequest { queue, broker, filter, max, cursor, order, before }) = unpack(request);
        let (which, more) = (dead_filter(filter)?, DeadPaging { order: &order, before: &before });
        Ok(page_message(context.dead_letters(&broker, &queue, which, paging(max, &cursor), more).await?).into())
    }

    async fn find_messages(&self, request: Request<FindMessagesRequest>) -> Reply<FindMessagesResponse> {
        let (context, FindMessagesRequest { q, broker, queue, max, timeout }) = unpack(request);
        let (queue, timeout) = (given(&queue).map(String::from), proto::duration("timeout", timeout)?);
        let request = FindRequest { text: q, broker, queue, max: nonzero(max), max_bytes: MAX_RESPONSE_BYTES, timeout };
        Ok(findings_message(&context, context.find_messages(request).await?).into())
    }

    async fn redrive_dead_letters(
        &self,
        request: Request<RedriveDeadLettersRequest>,
    ) -> Reply<RedriveDeadLettersResponse> {
        let (context, RedriveDeadLettersRequest { queue, broker, filter, all, max, snapshot }) = unpack(request);
        let (which, limit) = (dead_filter(filter)?, BulkLimit { all, max: nonzero(max) });
        let removal = context.remove_dead_letters(&broker, &queue, which, snapshot.as_deref(), limit, true).await?;
        removed(&removal).map(|(count, truncated)| RedriveDeadLettersResponse { count, truncated }.into())
    }

    async fn discard_dead_letters(
        &self,
        request: Request<DiscardDeadLettersRequest>,
    ) -> Reply<DiscardDeadLettersResponse> {
        let (context, DiscardDeadLettersRequest { queue, broker, filter, all, max, snapshot }) = unpack(request);
        let (which, limit) = (dead_filter(filter)?, BulkLimit { all, max: nonzero(max) });
        let removal = context.remove_dead_letters(&broker, &queue, which, snapshot.as_deref(), limit, false).await?;
        removed(&removal).map(|(count, truncated)| DiscardDeadLettersResponse { count, truncated }.into())
    }

    async fn start_redrive(&self, request: Request<StartRedriveRequest>) -> Reply<StartRedriveResponse> {
        let (context, StartRedriveRequest { queue, broker, filter, all, max, rate, destination }) = unpack(request);
        let (which, limit) = (dead_filter(filter)?, BulkLimit { all, max: nonzero(max) });
        let options = MoveOptions::new(given(&destination), nonzero(rate))?;
        let task = context.start_redrive(&broker, &queue, which, limit, options).await?;
        Ok(StartRedriveResponse { redrive: Some(redrive_message(task)) }.into())
    }

    async fn list_redrives(&self, request: Request<ListRedrivesRequest>) -> Reply<ListRedrivesResponse> {
        let (context, ListRedrivesRequest { queue, broker }) = &unpack(request);
        let Moves { moves, unanswered } = context.redrives(broker, queue).await?;
        let redrives = moves.into_iter().map(redrive_message).collect();
        Ok(ListRedrivesResponse { redrives, complete: unanswered.is_none() }.into())
    }

    async fn cancel_redrive(&self, request: Request<CancelRedriveRequest>) -> Reply<CancelRedriveResponse> {
        let (context, CancelRedriveRequest { queue, broker, id }) = &unpack(request);
        let task = context.cancel_redrive(broker, queue, id).await?;
        Ok(CancelRedriveResponse { redrive: Some(redrive_message(task)) }.into())
    }

    async fn list_messages(&self, request: Request<ListMessagesRequest>) -> Reply<ListMessagesResponse> {
        let (context, ListMessagesRequest { state, broker, filter, max, cursor, local, delayed, count }) =
            unpack(request);
        let search = Search { local, delayed, ..search(broker, state, filter)? };
        let page = context.messages(search.clone(), paging(max, &cursor)).await?;
        let (total, total_truncated) = if count { context.count_messages(&search).await? } else { (0, false) };
        let next = page.next.map(|next| next.to_string()).unwrap_or_default();
        Ok(ListMessagesResponse {
            messages: page.items.into_iter().map(|it| message_status(&context, it)).collect(),
            next,
            total: total as u64,
            total_truncated,
        }
        .into())
    }

    async fn retry_message(&self, request: Request<RetryMessageRequest>) -> Reply<RetryMessageResponse> {
        let (context, RetryMessageRequest { id, broker }) = &unpack(request);
        let found = FoundMessage { status: context.retry_message(broker, id).await?, message: None };
        Ok(RetryMessageResponse { message: Some(message_status(context, found)) }.into())
    }

    async fn retry_messages(&self, request: Request<RetryMessagesRequest>) -> Reply<RetryMessagesResponse> {
        let (context, RetryMessagesRequest { state, broker, filter, all, max, dry_run, snapshot }) = unpack(request);
        let (search, extent) = selected(broker, state, filter, all, max)?;
        let request = BulkRequest { action: BulkAction::Retry, search, extent, dry_run, snapshot };
        let CancelMessagesResponse { count, snapshot, .. } = changed(context.change_messages(request).await?)?;
        Ok(RetryMessagesResponse { count, snapshot }.into())
    }

    async fn cancel_messages(&self, request: Request<CancelMessagesRequest>) -> Reply<CancelMessagesResponse> {
        let (context, CancelMessagesRequest { state, broker, filter, all, max, dry_run, snapshot }) = unpack(request);
        let (search, extent) = selected(broker, state, filter, all, max)?;
        let request = BulkRequest { action: BulkAction::Cancel, search, extent, dry_run, snapshot };
        Ok(changed(context.change_messages(request).await?)?.into())
    }

    async fn cancel_message(&self, request: Request<CancelMessageRequest>) -> Reply<CancelMessageResponse> {
        let (context, CancelMessageRequest { id, broker }) = &unpack(request);
        Ok(CancelMessageResponse { message: Some(context.cancel_message(broker, id).await?.into()) }.into())
    }
}

fn selected(
    broker: String,
    state: String,
    filter: Option<MessageFilter>,
    all: bool,
    max: u32,
) -> Result<(Search, BulkLimit), Status> {
    // Protobuf cannot tell an empty list of ids from none. So an empty filter is refused, as `"ids": []` is in JSON.
    let all = (all || filter.is_some()).then_some(all);
    let search = search(broker, state, filter)?;
    let extent = search.extent(all, nonzero(max));
    Ok((search, extent))
}

fn paging(max: u32, cursor: &str) -> Paging<'_> {
    Paging { max: nonzero(max), max_bytes: MAX_RESPONSE_BYTES, cursor }
}

use tonic::{Request, Response, Status};

use super::{
    MAX_ANSWER_BYTES, Service,
    consume::received,
    messages::{dead_selection, search},
    status,
};
use crate::{
    config::{Binding, Exchange, Queue, QueueType},
    consume::{DeadLetter, Removal},
    error::Result,
    gateway::{Extent, LIST_NOTE, Paging, QueueState, exchange_name, queue_name},
    message::{ShortText, duration::Written},
    proto::{self, v1},
};

type Reply<T> = Result<Response<T>, Status>;

#[tonic::async_trait]
impl v1::admin_service_server::AdminService for Service {
    async fn list_queues(&self, request: Request<v1::ListQueuesRequest>) -> Reply<v1::ListQueuesResponse> {
        let queues = self.0.queues(&request.get_ref().broker).await?.iter().map(queue_message).collect();
        Ok(v1::ListQueuesResponse { queues, note: LIST_NOTE.into() }.into())
    }

    async fn get_queue(&self, request: Request<v1::GetQueueRequest>) -> Reply<v1::GetQueueResponse> {
        let v1::GetQueueRequest { queue, broker } = request.get_ref();
        Ok(v1::GetQueueResponse { queue: Some(queue_message(&self.0.queue(broker, queue).await?)) }.into())
    }

    async fn declare_queue(&self, request: Request<v1::DeclareQueueRequest>) -> Reply<v1::DeclareQueueResponse> {
        let request = request.into_inner();
        let mut queue = Queue::named(queue_name(&request.queue)?);
        queue.kind = QueueType::parse(&request.r#type)?;
        queue.max_length = request.max_length;
        queue.message_ttl = proto::duration("message_ttl", request.message_ttl)?.map(Written);
        queue.arguments = proto::headers(request.arguments)?;
        let (state, created) = self.0.declare_queue(&request.broker, queue).await?;
        Ok(v1::DeclareQueueResponse { queue: Some(queue_message(&state)), created }.into())
    }

    async fn delete_queue(&self, request: Request<v1::DeleteQueueRequest>) -> Reply<v1::DeleteQueueResponse> {
        let v1::DeleteQueueRequest { queue, broker } = request.get_ref();
        Ok(v1::DeleteQueueResponse { count: self.0.delete_queue(broker, queue).await? as u64 }.into())
    }

    async fn purge_queue(&self, request: Request<v1::PurgeQueueRequest>) -> Reply<v1::PurgeQueueResponse> {
        let v1::PurgeQueueRequest { queue, broker } = request.get_ref();
        Ok(v1::PurgeQueueResponse { count: self.0.purge_queue(broker, queue).await? as u64 }.into())
    }

    async fn list_exchanges(&self, request: Request<v1::ListExchangesRequest>) -> Reply<v1::ListExchangesResponse> {
        let exchanges = self.0.exchanges(&request.get_ref().broker)?.iter().map(exchange_message).collect();
        Ok(v1::ListExchangesResponse { exchanges, note: LIST_NOTE.into() }.into())
    }

    async fn get_exchange(&self, request: Request<v1::GetExchangeRequest>) -> Reply<v1::GetExchangeResponse> {
        let v1::GetExchangeRequest { exchange, broker } = request.get_ref();
        Ok(v1::GetExchangeResponse { exchange: Some(exchange_message(&self.0.exchange(broker, exchange).await?)) }
            .into())
    }

    async fn declare_exchange(
        &self,
        request: Request<v1::DeclareExchangeRequest>,
    ) -> Reply<v1::DeclareExchangeResponse> {
        let v1::DeclareExchangeRequest { exchange, broker } = request.into_inner();
        let v1::Exchange { name, r#type, alternate, arguments } = exchange.unwrap_or_default();
        let alternate = given(&alternate).map(exchange_name).transpose().map_err(|error| error.at("alternate"))?;
        let exchange = Exchange::new(exchange_name(&name)?, given(&r#type), alternate, proto::headers(arguments)?);
        let created = self.0.declare_exchange(&broker, &exchange).await?;
        Ok(v1::DeclareExchangeResponse { exchange: Some(exchange_message(&exchange)), created }.into())
    }

    async fn delete_exchange(&self, request: Request<v1::DeleteExchangeRequest>) -> Reply<v1::DeleteExchangeResponse> {
        self.0.delete_exchange(&request.get_ref().broker, &request.get_ref().exchange).await?;
        Ok(v1::DeleteExchangeResponse {}.into())
    }

    async fn list_bindings(&self, request: Request<v1::ListBindingsRequest>) -> Reply<v1::ListBindingsResponse> {
        let bindings = self.0.bindings(&request.get_ref().broker)?.iter().map(binding_message).collect();
        Ok(v1::ListBindingsResponse { bindings, note: LIST_NOTE.into() }.into())
    }

    async fn declare_binding(&self, request: Request<v1::DeclareBindingRequest>) -> Reply<v1::DeclareBindingResponse> {
        let request = request.into_inner();
        self.0.set_binding(&request.broker, &binding(request.binding)?, true).await?;
        Ok(v1::DeclareBindingResponse {}.into())
    }

    async fn delete_binding(&self, request: Request<v1::DeleteBindingRequest>) -> Reply<v1::DeleteBindingResponse> {
        let request = request.into_inner();
        self.0.set_binding(&request.broker, &binding(request.binding)?, false).await?;
        Ok(v1::DeleteBindingResponse {}.into())
    }

    async fn list_dead_letters(
        &self,
        request: Request<v1::ListDeadLettersRequest>,
    ) -> Reply<v1::ListDeadLettersResponse> {
        let v1::ListDeadLettersRequest { queue, broker, filter, max, cursor } = request.into_inner();
        let page = self.0.dead_letters(&broker, &queue, dead_selection(filter)?, paging(max, &cursor)).await?;
        let (messages, next) =
            (page.letters.into_iter().map(letter_message).collect(), page.next.map(|next| next.to_string()));
        Ok(v1::ListDeadLettersResponse { messages, next: next.unwrap_or_default(), truncated: page.truncated }.into())
    }

    async fn redrive_dead_letters(
        &self,
        request: Request<v1::RedriveDeadLettersRequest>,
    ) -> Reply<v1::RedriveDeadLettersResponse> {
        let v1::RedriveDeadLettersRequest { queue, broker, filter, all, max } = request.into_inner();
        let removal =
            self.0.remove_dead_letters(&broker, &queue, dead_selection(filter)?, extent(all, max), true).await?;
        removed(&removal).map(|(count, truncated)| v1::RedriveDeadLettersResponse { count, truncated }.into())
    }

    async fn discard_dead_letters(
        &self,
        request: Request<v1::DiscardDeadLettersRequest>,
    ) -> Reply<v1::DiscardDeadLettersResponse> {
        let v1::DiscardDeadLettersRequest { queue, broker, filter, all, max } = request.into_inner();
        let removal =
            self.0.remove_dead_letters(&broker, &queue, dead_selection(filter)?, extent(all, max), false).await?;
        removed(&removal).map(|(count, truncated)| v1::DiscardDeadLettersResponse { count, truncated }.into())
    }

    async fn list_messages(&self, request: Request<v1::ListMessagesRequest>) -> Reply<v1::ListMessagesResponse> {
        let v1::ListMessagesRequest { state, broker, filter, max, cursor } = request.into_inner();
        let page = self.0.messages(search(broker, state, filter)?, paging(max, &cursor)).await?;
        let next = page.next.map(|next| next.to_string()).unwrap_or_default();
        Ok(v1::ListMessagesResponse { messages: page.items.into_iter().map(Into::into).collect(), next }.into())
    }

    async fn retry_message(&self, request: Request<v1::RetryMessageRequest>) -> Reply<v1::RetryMessageResponse> {
        let v1::RetryMessageRequest { id, broker } = request.get_ref();
        Ok(v1::RetryMessageResponse { message: Some(self.0.retry_message(broker, id).await?.into()) }.into())
    }

    async fn retry_messages(&self, request: Request<v1::RetryMessagesRequest>) -> Reply<v1::RetryMessagesResponse> {
        let v1::RetryMessagesRequest { state, broker, filter, all, max } = request.into_inner();
        let count = self.0.retry_messages(search(broker, state, filter)?, extent(all, max)).await?;
        Ok(v1::RetryMessagesResponse { count: count as u64 }.into())
    }

    async fn cancel_message(&self, request: Request<v1::CancelMessageRequest>) -> Reply<v1::CancelMessageResponse> {
        let v1::CancelMessageRequest { id, broker } = request.get_ref();
        Ok(v1::CancelMessageResponse { message: Some(self.0.cancel_message(broker, id).await?.into()) }.into())
    }
}

fn given(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn binding(binding: Option<v1::Binding>) -> Result<Binding> {
    let v1::Binding { exchange, queue, routing_key, arguments } = binding.unwrap_or_default();
    let routing_key = ShortText::new(&routing_key).map_err(|error| error.at("routing_key"))?;
    Ok(Binding::new(exchange_name(&exchange)?, queue_name(&queue)?, routing_key, proto::headers(arguments)?))
}

fn extent(all: bool, max: u32) -> Extent {
    Extent { all, max: Some(max).filter(|max| *max > 0) }
}

fn paging(max: u32, cursor: &str) -> Paging<'_> {
    Paging { max: Some(max).filter(|max| *max > 0), max_bytes: MAX_ANSWER_BYTES, cursor }
}

fn removed(removal: &Removal) -> Result<(u64, bool), Status> {
    match &removal.error {
        Some(error) => Err(status::with_facts(error, [("count".into(), removal.count.to_string())])),
        None => Ok((removal.count as u64, removal.truncated)),
    }
}

fn queue_message(queue: &QueueState) -> v1::Queue {
    let (policy, backoff) = (&queue.policy, &queue.policy.backoff);
    v1::Queue {
        name: String::from(&*queue.name),
        configured: queue.configured,
        exists: queue.exists,
        ready: queue.ready as u64,
        leased: queue.leased as u64,
        dead: queue.dead as u64,
        consumers: queue.consumers as u64,
        policy: Some(v1::QueuePolicy {
            visibility: policy.visibility.try_into().ok(),
            max_deliveries: policy.max_deliveries,
            backoff: Some(v1::Backoff {
                initial: backoff.initial.try_into().ok(),
                multiplier: backoff.multiplier,
                max: backoff.max.try_into().ok(),
            }),
            dead_letter: policy.dead_letter.name().into(),
            track: policy.tracking().and_then(|tracking| tracking.within.try_into().ok()),
            max_resends: policy.max_resends,
        }),
    }
}

fn exchange_message(exchange: &Exchange) -> v1::Exchange {
    v1::Exchange {
        name: String::from(&*exchange.name),
        r#type: exchange.kind.clone(),
        alternate: exchange.alternate.as_deref().unwrap_or_default().into(),
        arguments: proto::fields(&exchange.arguments),
    }
}

fn binding_message(binding: &Binding) -> v1::Binding {
    v1::Binding {
        exchange: String::from(&*binding.exchange),
        queue: String::from(&*binding.queue),
        routing_key: String::from(&*binding.routing_key),
        arguments: proto::fields(&binding.arguments),
    }
}

fn letter_message(DeadLetter { message, death }: DeadLetter) -> v1::DeadLetter {
    let death = v1::Death {
        reason: death.reason,
        cause: death.cause,
        attempts: death.attempts,
        at: Some(proto::timestamp(death.at)),
    };
    v1::DeadLetter { message: Some(received(message)), death: Some(death) }
}

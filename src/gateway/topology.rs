//! Changing queues, exchanges and bindings, and listing the last two.

use std::{collections::BTreeMap, time::Duration};

use futures_util::future::join;
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{CALLER_LEFT, Listing, QueueState, RequestContext, listing::listed, queue_name};
use crate::{
    access::{Keys, Target},
    catalog::{Author, QueueChange, Transaction},
    components::Backend,
    config::Right,
    error::{Code, Error, Result},
    journal::Facts,
    message::{Destination, ExchangeName, QueueName, check_table, check_text},
    setting::ConfigError,
    topology::{Binding, Cataloged, Exchange, Pause, Push, Queue},
};

fn ends(binding: &Binding) -> [Target<'_>; 2] {
    let destination = match &binding.destination {
        Destination::Queue(queue) => Target::Queue(queue),
        Destination::Exchange(exchange) => Target::Exchange(exchange, Keys::All),
    };
    [Target::Exchange(&binding.exchange, Keys::One(&binding.routing_key)), destination]
}

fn invalid(error: ConfigError) -> Error {
    Error::invalid(error.0)
}

pub fn exchange_name(name: &str) -> Result<ExchangeName> {
    ExchangeName::new(name).map_err(|error| error.at("exchange"))
}

/// After this long, a change that has not begun is dropped if its caller has gone.
const KEEP_ABANDONED_FOR: Duration = Duration::from_secs(5);

/// While the catalog is unavailable, callers time out and try again. Their earlier tries would pile up, hold back the
/// recovery, and take effect long after anybody expects them to.
pub(super) async fn begin(backend: &Backend) -> Result<Transaction<'_>> {
    let caller_left = CALLER_LEFT.try_with(CancellationToken::clone).unwrap_or_default();
    tokio::select! {
        transaction = backend.catalog.begin() => transaction,
        _ = join(sleep(KEEP_ABANDONED_FOR), caller_left.cancelled()) => {
            tracing::debug!("the caller left before the catalog was free");
            Err(Code::Overloaded.with("the catalog was not free in time, so nothing was changed"))
        }
    }
}

impl RequestContext {
    pub(super) fn author(&self) -> Author<'_> {
        Author { name: &self.token().name, tenant: self.tenant() }
    }

    /// Commits a change, and puts it in force on the other gateways.
    pub(super) async fn commit(&self, backend: &Backend, transaction: Transaction<'_>) -> Result<()> {
        if let Some(changes) = transaction.commit().await? {
            backend.log.put_in_force(vec![Facts::of_catalog(backend.broker.name(), changes, Timestamp::now())]).await;
        }
        Ok(())
    }

    /// The broker's vhost, and the catalog's entries that the caller may inspect.
    pub fn catalog(&self, broker: &str) -> Result<(String, Cataloged)> {
        let backend = self.authorize_any(&[Right::Inspect, Right::Bind])?.backend(broker)?;
        let mut entries = backend.catalog.entries();
        entries.queues.retain(|it| self.may(Right::Inspect, backend, Target::Queue(&it.name)));
        entries.exchanges.retain(|it| self.may(Right::Inspect, backend, Target::Exchange(&it.name, Keys::None)));
        entries.bindings.retain(|it| self.may_see_binding(backend, it));
        entries.schedules.retain(|it| self.may(Right::Inspect, backend, Target::Schedule(&it.name)));
        Ok((backend.broker.vhost().into(), entries))
    }

    /// Checks the grants for a change to a queue. Whoever manages a dead-letter queue can read and discard its letters.
    fn authorize_change(&self, broker: &str, name: &QueueName, change: &QueueChange) -> Result<&Backend> {
        let backend = self.authorize(Right::Manage, broker, Target::Queue(name))?;
        let in_force = backend.broker.policy(name).dead_letters_of(name);
        if let Some(target) = change.set.dead_letter_queue.as_ref().filter(|it| Some(*it) != in_force.as_ref()) {
            self.require(Right::Manage, broker, Target::Queue(target))
                .map_err(|error| error.at("dead_letter_queue"))?;
        }
        Ok(backend)
    }

    /// A change that leaves the push as it is, or ends it, takes no further grant.
    fn check_push(
        &self,
        broker: &str,
        transaction: &Transaction,
        name: &QueueName,
        change: &QueueChange,
    ) -> Result<()> {
        let Some(push) = transaction.new_push(name, change)? else { return Ok(()) };
        let Push { endpoint, .. } = &*push;
        Push::check_endpoint_name(endpoint).map_err(|error| invalid(error).at("push.endpoint"))?;
        self.require(Right::Push, broker, Target::Endpoint(endpoint))?;
        self.require(Right::Consume, broker, Target::Queue(name))?;
        if !self.has_endpoint(endpoint) {
            return Err(Error::invalid(format!(
                "push.endpoint: the config has no [[endpoints]] entry named {endpoint:?}"
            )));
        }
        Ok(())
    }

    /// Returns the queue's state, and whether the queue is new.
    pub async fn declare_queue(&self, broker: &str, queue: &Queue, change: &QueueChange) -> Result<(QueueState, bool)> {
        let backend = self.authorize_change(broker, &queue.name, change)?;
        self.check_dead_lettering(broker, queue)?;
        queue.check().map_err(invalid)?;
        check_table(&queue.arguments).map_err(|error| error.at("arguments"))?;
        let audit = self.audit("declare", backend.broker.name(), change.describe(&queue.name));
        let declare = async {
            let mut transaction = begin(backend).await?;
            self.check_push(broker, &transaction, &queue.name, change)?;
            let is_new = transaction.declare_queue(queue, change, &self.author()).await?;
            self.commit(backend, transaction).await.map(|()| is_new)
        };
        let is_new = audit.finish(declare.await)?;
        Ok((self.changed_queue(backend, &queue.name).await, is_new))
    }

    pub async fn update_queue(&self, broker: &str, name: &str, change: &QueueChange) -> Result<QueueState> {
        self.change_queue("update", broker, &queue_name(name)?, change).await
    }

    pub async fn set_paused(&self, broker: &str, name: &str, is_paused: bool) -> Result<QueueState> {
        let pause = is_paused.then(|| Pause { by: String::from(&*self.token().name), at: Timestamp::now() });
        let change = QueueChange { pause: Some(pause), ..QueueChange::default() };
        self.change_queue(if is_paused { "pause" } else { "resume" }, broker, &queue_name(name)?, &change).await
    }

    async fn change_queue(
        &self,
        action: &'static str,
        broker: &str,
        name: &QueueName,
        change: &QueueChange,
    ) -> Result<QueueState> {
        let backend = self.authorize_change(broker, name, change)?;
        let audit = self.audit(action, backend.broker.name(), change.describe(name));
        let update = async {
            let mut transaction = begin(backend).await?;
            self.check_push(broker, &transaction, name, change)?;
            transaction.change_queue(name, change, &self.author()).await?;
            self.commit(backend, transaction).await
        };
        audit.finish(update.await)?;
        Ok(self.changed_queue(backend, name).await)
    }

    pub async fn exchanges(&self, broker: &str) -> Result<Listing<Exchange>> {
        let backend = self.authorize_any(&[Right::Inspect])?.backend(broker)?;
        let (real, note) = listed(backend.broker.management().map(|api| api.exchanges())).await;
        let known = backend.broker.known();
        let real = real.into_iter().flatten().map(|it| Exchange { broadcast: known.is_broadcast(&it.name), ..it });
        let all = known.exchanges().values().map(|it| Exchange::clone(it)).chain(real);
        let visible = all.filter(|it| self.may(Right::Inspect, backend, Target::Exchange(&it.name, Keys::None)));
        let by_name: BTreeMap<_, _> = visible.map(|exchange| (exchange.name.clone(), exchange)).collect();
        Ok(Listing::whole(by_name.into_values().collect(), note))
    }

    /// The type is empty if it is not known, because AMQP does not reveal it.
    pub async fn exchange(&self, broker: &str, name: &str) -> Result<Exchange> {
        let name = exchange_name(name)?;
        let backend = self.authorize(Right::Inspect, broker, Target::Exchange(&name, Keys::None))?;
        backend.broker.manager().find_exchange(&name).await?;
        let (real, _) = listed(backend.broker.management().map(|api| api.exchange(&name))).await;
        let known = || backend.broker.known().exchanges().get(&name).map(|it| Exchange::clone(it));
        let real = real.flatten().map(|it| Exchange { broadcast: backend.broker.known().is_broadcast(&name), ..it });
        Ok(real.or_else(known).unwrap_or_else(|| Exchange::new(name, Some(""), None, BTreeMap::new())))
    }

    /// Returns whether it is new.
    /// Without `broadcast` that setting stays as it is, so that a service's plain declaration ends nobody's listeners.
    pub async fn declare_exchange(
        &self,
        broker: &str,
        exchange: &mut Exchange,
        broadcast: Option<bool>,
    ) -> Result<bool> {
        let backend = self.authorize(Right::Manage, broker, Target::WholeExchange(&exchange.name))?;
        backend.log.read_latest().await;
        exchange.broadcast = broadcast.unwrap_or_else(|| backend.broker.known().is_broadcast(&exchange.name));
        let exchange = &*exchange;
        self.check_alternates(broker, exchange)?;
        exchange.check().map_err(invalid)?;
        check_table(&exchange.arguments).map_err(|error| error.at("arguments"))?;
        let audit = self.audit("declare", backend.broker.name(), &exchange.name);
        let declare = async {
            let mut transaction = begin(backend).await?;
            let is_new = transaction.declare_exchange(exchange, &self.author()).await?;
            self.commit(backend, transaction).await.map(|()| is_new)
        };
        audit.finish(declare.await)
    }

    pub async fn delete_exchange(&self, broker: &str, name: &str) -> Result<()> {
        let name = exchange_name(name)?;
        let backend = self.authorize(Right::Manage, broker, Target::WholeExchange(&name))?;
        let audit = self.audit("delete", backend.broker.name(), &name);
        let delete = async {
            let mut transaction = begin(backend).await?;
            transaction.delete_exchange(&name).await?;
            self.commit(backend, transaction).await
        };
        audit.finish(delete.await)
    }

    pub async fn bindings(&self, broker: &str) -> Result<Listing<Binding>> {
        Ok(self.visible_bindings(self.authorize_any(&[Right::Inspect, Right::Bind])?.backend(broker)?, None).await)
    }

    fn may_see_binding(&self, backend: &Backend, binding: &Binding) -> bool {
        ends(binding)
            .into_iter()
            .all(|end| self.may(Right::Inspect, backend, end) || self.may(Right::Bind, backend, end))
    }

    /// Those of one queue, or of all. The management API has the known ones too, unless the broker has just lost them.
    pub(super) async fn visible_bindings(&self, backend: &Backend, queue: Option<&QueueName>) -> Listing<Binding> {
        let (real, note) = listed(backend.broker.management().map(|api| api.bindings(queue))).await;
        let is_wanted = |binding: &&Binding| queue.is_none_or(|queue| binding.queue() == Some(queue));
        let mut all = real.unwrap_or_else(|| backend.broker.known().bindings().filter(is_wanted).cloned().collect());
        all.retain(|binding| self.may_see_binding(backend, binding));
        Listing::whole(all, note)
    }

    /// Makes the binding, or with `bound` false removes it.
    pub async fn set_binding(&self, broker: &str, binding: &Binding, bound: bool) -> Result<()> {
        let [exchange, destination] = ends(binding);
        let backend = self.authorize(Right::Bind, broker, exchange)?;
        match binding.destination {
            Destination::Queue(_) => _ = self.require(Right::Bind, broker, destination)?,
            // It passes messages on to any queue behind it, and one that is full would hold up the first exchange.
            Destination::Exchange(_) => {
                self.require(Right::Manage, broker, exchange)?;
                self.check_target(broker, destination)?;
            }
        }
        check_text(&binding.routing_key).map_err(|error| error.at("routing_key"))?;
        check_table(&binding.arguments).map_err(|error| error.at("arguments"))?;
        let audit = match bound {
            true => self.audit("bind", backend.broker.name(), format_args!("{destination} to {exchange}")),
            false => self.audit("unbind", backend.broker.name(), format_args!("{destination} from {exchange}")),
        };
        let change = async {
            let mut transaction = begin(backend).await?;
            // A full queue makes the broker nack every publish that the exchange routes to it.
            let known = backend.broker.known();
            let can_block =
                binding.queue().and_then(|it| known.queues().get(it)).is_some_and(|it| it.can_refuse_publishes());
            if bound && can_block && !self.may(Right::Manage, backend, exchange) {
                let action =
                    format!("bind a queue that refuses publishes when it is full; that takes manage on {exchange}");
                return Err(self.token().forbidden(&action));
            }
            if bound { transaction.bind(binding, &self.author()).await } else { transaction.unbind(binding).await }?;
            self.commit(backend, transaction).await
        };
        audit.finish(change.await)
    }
}

//! The changes that callers make. Each is checked and staged first, so one that is refused leaves the broker alone.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    Author, Transaction,
    entry::{DELETED, Item, PURGED, binding_key, epoch_key, exchange_key, queue_key},
};
use crate::{
    broker::{Broker, if_present},
    error::{Code, Error, Result, quoted},
    message::{ExchangeName, QueueName},
    setting::ConfigError,
    topology::{Binding, Exchange, LetterHolder, Pause, PolicyOverrides, Push, Queue, Tags, check_broadcast_routes},
};

/// A change to a queue's policy, tags, SQS attributes or pause.
#[derive(Default)]
pub struct QueueChange {
    pub set: PolicyOverrides,
    /// The keys that go back to their defaults, such as `visibility` or `backoff.max`.
    pub reset: Vec<String>,
    /// Every key that is not in `set` goes back to its default.
    pub replaces_policy: bool,
    /// `None` removes a tag.
    pub tags: BTreeMap<String, Option<String>>,
    pub replaces_tags: bool,
    /// `None` removes an SQS attribute.
    pub sqs: BTreeMap<String, Option<String>>,
    pub replaces_sqs: bool,
    /// It cannot be changed, so any other value than the queue's own is a conflict.
    pub ordered: Option<bool>,
    /// A declaration is refused if the queue exists.
    pub if_new: bool,
    /// `Some(None)` resumes. A queue that is paused already keeps its first pause.
    pub pause: Option<Option<Pause>>,
}

impl QueueChange {
    /// The SQS attributes that the gateway sets itself.
    pub const SQS_CREATED: &str = "CreatedTimestamp";
    pub const SQS_MODIFIED: &str = "LastModifiedTimestamp";

    fn apply_to(&self, mut queue: Queue) -> Result<Queue> {
        if self.replaces_policy {
            queue.overrides = PolicyOverrides::default();
        }
        self.reset.iter().try_for_each(|key| queue.overrides.reset(key))?;
        queue.overrides = self.set.or(&queue.overrides);
        queue.tags.retain(|name, _| !self.replaces_tags && !self.tags.contains_key(name));
        queue.tags.extend(self.tags.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        if self.replaces_sqs {
            let is_sqs_queue = queue.sqs.get(Self::SQS_CREATED).is_some();
            queue.sqs.0.retain(|name, _| is_sqs_queue && [Self::SQS_CREATED, Self::SQS_MODIFIED].contains(&&**name));
        }
        queue.sqs.0.retain(|name, _| !self.sqs.contains_key(name));
        queue.sqs.0.extend(self.sqs.iter().filter_map(|(name, value)| Some((name.clone(), value.clone()?))));
        if let Some(pause) = &self.pause {
            queue.pause = pause.clone().map(|pause| queue.pause.take().unwrap_or(pause));
        }
        Ok(queue)
    }

    /// The first key that the config file sets, and to which this would give another value. What the catalog has of its
    /// own, in `stored`, can always be removed.
    fn conflict_with(&self, configured: &Queue, stored: &Queue) -> Option<String> {
        let (set, own) = (self.set.values(), stored.overrides.values());
        let is_reset = |key: &str| {
            !self.replaces_policy
                && !own.contains_key(key)
                && self.reset.iter().any(|it| key.split('.').next() == Some(it) || it == key)
        };
        let mut keys = configured.overrides.values().into_iter();
        let key = keys.find(|(key, value)| set.get(key).map_or_else(|| is_reset(key), |new| new != value));
        let changes_tag = |(name, value): &(&String, &String)| match self.tags.get(*name) {
            Some(Some(new)) => new != *value,
            Some(None) => !stored.tags.contains_key(*name),
            None => false,
        };
        let tag = || configured.tags.iter().find(changes_tag).map(|(name, _)| format!("tags.{name}"));
        key.map(|(key, _)| key).or_else(tag)
    }

    /// For the audit log. Tags are named without their values, which may be sensitive.
    pub fn describe(&self, queue: &QueueName) -> String {
        let set = self.set.values().into_iter().map(|(key, value)| format!("{key} = {value}"));
        let reset = self.reset.iter().take(20).map(|key| format!("reset {}", quoted(key)));
        let tags = self.tags.keys().take(50).map(|name| format!("tag {}", quoted(name)));
        let sqs = self.sqs.iter().filter_map(|(name, value)| Some(format!("{name} = {}", quoted(value.as_ref()?))));
        [queue.to_string()].into_iter().chain(set).chain(reset).chain(sqs).chain(tags).collect::<Vec<_>>().join(", ")
    }
}

fn invalid(error: ConfigError) -> Error {
    Error::invalid(error.0)
}

fn conflict(error: ConfigError) -> Error {
    Code::TopologyConflict.with(error.0)
}

fn set_by_config(subject: impl std::fmt::Display, key: &str) -> Error {
    Code::TopologyConflict.with(format!("the config file sets `{key}` for {subject}, and it wins; change it there"))
}

impl Transaction<'_> {
    fn queue(&self, name: &QueueName) -> Queue {
        match self.base.item(&queue_key(name)) {
            Some(Item::Queue(queue)) => Queue::clone(queue),
            _ => Queue::unmanaged(name.clone()),
        }
    }

    /// Where the queue would push after `change`, unless it does so already.
    pub fn new_push(&self, name: &QueueName, change: &QueueChange) -> Result<Option<Arc<Push>>> {
        let (known, queue) = (self.broker().known(), change.apply_to(self.queue(name))?);
        let merged = known.configured(name).map_or_else(|| queue.clone(), |configured| configured.over(&queue));
        Ok(merged.policy(known.defaults()).push.filter(|push| Some(push) != known.policy(name).push.as_ref()))
    }

    /// Stages `queue` with `change`. Returns the queue as it will be in force.
    async fn stage_queue(&mut self, queue: Queue, change: &QueueChange, author: &Author<'_>) -> Result<Queue> {
        let known = self.broker().known();
        let configured = known.configured(&queue.name);
        let conflict = configured.and_then(|configured| change.conflict_with(configured, &queue));
        let mut queue = change.apply_to(queue)?;
        if self.new_push(&queue.name, change)?.is_some() {
            queue.pushed_by = Some(author.name.into());
        }
        queue.pushed_by.take_if(|_| queue.overrides.push.is_none());
        if let Some(key) = conflict {
            return Err(set_by_config(&queue.name, &key));
        }
        let merged = configured.map_or_else(|| queue.clone(), |configured| configured.over(&queue));
        queue.check().map_err(invalid)?;
        // A policy that a later config has made invalid must not stand in the way of a pause.
        if change.pause.is_none() {
            merged.check_policy(known.defaults(), self.catalog.limits.policy()).map_err(invalid)?;
        }
        if change.set.visibility.is_some() || change.replaces_policy || !change.reset.is_empty() {
            self.check_visibility(&merged)?;
        }
        if change.set.track.is_some() && merged.policy(known.defaults()).tracking().is_some() {
            known.bindings().try_for_each(|binding| known.check_trackable(binding, |name| *name == queue.name))?;
        }
        if let Some(former) = known.queues().get(&queue.name).and_then(|it| it.dead_letter_queue())
            && merged.dead_letter_queue() != Some(former)
        {
            self.note_letters(&queue.name, former, author).await?;
        }
        let has_nothing = queue.overrides == PolicyOverrides::default()
            && queue.tags == Tags::new()
            && queue.pause.is_none()
            && queue.sqs.is_empty();
        if has_nothing && !queue.declare {
            if self.remove(queue_key(&queue.name))? {
                self.check_writable()?;
            }
        } else {
            self.put(&Item::Queue(queue.into()), author).await?;
        }
        Ok(merged)
    }

    fn check_visibility(&self, queue: &Queue) -> Result<()> {
        let visibility = queue.policy(self.broker().known().defaults()).visibility;
        queue
            .check_visibility(self.catalog.lease_rules, visibility, self.broker().consumer_timeout(queue))
            .map_err(invalid)
    }

    /// Declares a queue with the settings of `declared`. Returns whether it is new.
    pub async fn declare_queue(&mut self, declared: &Queue, change: &QueueChange, author: &Author<'_>) -> Result<bool> {
        let (name, known) = (&declared.name, self.broker().known());
        let is_new = if_present(self.broker().manager().find_queue(name).await)?.is_none();
        if change.if_new && !is_new {
            return Err(Code::TopologyConflict.with(format!("{name} exists already, and was not changed")));
        }
        let configured = known.configured(name).filter(|configured| configured.declare);
        if let Some(key) = configured.and_then(|configured| configured.declaration_difference(declared)) {
            return Err(set_by_config(name, key));
        }
        let mut queue = self.queue(name).declared_as(declared);
        // A new queue with SQS attributes is an SQS queue, whichever API makes it.
        if let Some(Some(now)) =
            change.sqs.get(QueueChange::SQS_MODIFIED).filter(|_| !known.queues().contains_key(name))
        {
            queue.sqs.0.insert(QueueChange::SQS_CREATED.into(), now.clone());
        }
        let queue = self.stage_queue(queue, change, author).await?;
        if is_new && !known.queues().contains_key(name) {
            // A gateway that had missed the deletion would give the new queue's messages the old one's epoch.
            self.repeat(&epoch_key(DELETED, name));
        }
        // Even the default may be too long for these settings.
        self.check_visibility(&queue)?;
        // If that one is missing, nothing may be left behind.
        if queue.has_external_dead_letter_queue(known.defaults()) {
            declare_dead_letter_queue(self.broker(), &queue).await?;
        }
        self.broker().manager().declare_queue(&queue).await?;
        declare_dead_letter_queue(self.broker(), &queue).await.map(|()| is_new)
    }

    /// Changes a queue that exists, whoever declared it.
    pub async fn change_queue(&mut self, name: &QueueName, change: &QueueChange, author: &Author<'_>) -> Result<()> {
        if !self.broker().known().queues().contains_key(name) {
            self.broker().manager().find_queue(name).await?;
        }
        match change.ordered.filter(|ordered| *ordered != self.broker().known().is_ordered(name)) {
            Some(true) => {
                return Err(Code::TopologyConflict.with(format!("{name} is not `ordered`. {}", Queue::TO_ORDER)));
            }
            Some(false) => return Err(Code::TopologyConflict.with(format!("{name} is `ordered` until it is deleted"))),
            None => {}
        }
        let queue = self.stage_queue(self.queue(name), change, author).await?;
        declare_dead_letter_queue(self.broker(), &queue).await
    }

    /// Returns how many ready messages went with it.
    pub async fn delete_queue(&mut self, name: &QueueName, author: &Author<'_>) -> Result<usize> {
        if let Some(count) = self.broker().known().dead_letter_queues().get(name) {
            let detail = format!("{name} is the dead_letter_queue of {count} queues; change or delete those first");
            return Err(Code::TopologyConflict.with(detail));
        }
        let was_recorded = self.forget_queue(name, author).await?;
        // A gateway that could not read an epoch would give new messages the earlier one, and they would be dropped.
        let last_deletion = self.broker().known().epoch(name).deleted;
        match self.check_writable() {
            Ok(()) => self.add_tombstone(epoch_key(DELETED, name))?,
            Err(_) => _ = self.session.deleted_unrecorded.insert(name.clone(), last_deletion),
        }
        forgiving(self.broker().manager().delete_queue(name).await, was_recorded)
    }

    /// Ends every message that is kept outside the queue.
    pub fn raise_epoch(&mut self, name: &QueueName) -> Result<()> {
        self.check_writable()?;
        self.add_tombstone(epoch_key(PURGED, name))
    }

    /// Raises the epochs of the queues that were deleted during an alarm, and are still gone.
    pub(super) async fn record_deletions(&mut self) -> Result<()> {
        for (name, epoch) in self.session.deleted_unrecorded.clone() {
            // It stays until a transaction with its tombstone has been committed.
            let is_recorded = self.broker().known().epoch(&name).deleted > epoch;
            if is_recorded || if_present(self.broker().manager().find_queue(&name).await)?.is_some() {
                self.session.deleted_unrecorded.remove(&name);
            } else {
                self.add_tombstone(epoch_key(DELETED, &name))?;
            }
        }
        Ok(())
    }

    /// Records that `holder` may have dead letters of `queue`. The repair removes that when it has none.
    pub(super) async fn note_letters(
        &mut self,
        queue: &QueueName,
        holder: &QueueName,
        author: &Author<'_>,
    ) -> Result<()> {
        let item = Item::LetterHolder(LetterHolder { queue: queue.clone(), holder: holder.clone() }.into());
        self.put(&item, author).await
    }

    /// Removes a queue and its bindings from the catalog, and not from the broker. Returns whether it had an entry.
    pub async fn forget_queue(&mut self, name: &QueueName, author: &Author<'_>) -> Result<bool> {
        for holder in name.dead_letters().into_iter().chain(self.broker().policy(name).dead_letter_queue) {
            let depth = if_present(self.broker().manager().depth(&holder).await)?;
            // A deletion has to work during an alarm too, and with a full catalog.
            if depth.is_some_and(|depth| depth.ready + depth.consumers > 0)
                && let Err(error) = self.note_letters(name, &holder, author).await
            {
                tracing::warn!(queue = &**name, %error, "the queue's dead letters will be in no list");
            }
        }
        self.remove_bindings(|binding| binding.queue() == Some(name))?;
        self.remove(queue_key(name))
    }

    /// Returns whether it is new.
    pub async fn declare_exchange(&mut self, exchange: &Exchange, author: &Author<'_>) -> Result<bool> {
        let configured = self.broker().topology().exchanges.iter().find(|it| it.name == exchange.name);
        if let Some(key) = configured.and_then(|configured| configured.difference(exchange)) {
            return Err(set_by_config(&exchange.name, key));
        }
        let known = self.broker().known();
        let others = known.exchanges().values().map(Arc::as_ref).filter(|it| it.name != exchange.name);
        check_broadcast_routes(others.chain([exchange]), known.bindings()).map_err(conflict)?;
        self.put(&Item::Exchange(exchange.clone().into()), author).await?;
        let is_new = if_present(self.broker().manager().find_exchange(&exchange.name).await)?.is_none();
        self.broker().manager().declare_exchange(exchange).await.map(|()| is_new)
    }

    pub async fn delete_exchange(&mut self, name: &ExchangeName) -> Result<()> {
        self.remove_bindings(|binding| binding.exchange == *name || binding.onward_exchange() == Some(name))?;
        let was_recorded = self.remove(exchange_key(name))?;
        forgiving(self.broker().manager().delete_exchange(name).await, was_recorded)
    }

    pub async fn bind(&mut self, binding: &Binding, author: &Author<'_>) -> Result<()> {
        let known = self.broker().known();
        if let Err(untrackable) = known.check_trackable(binding, |queue| known.is_tracked(queue)) {
            // A misspelt name is the likelier cause.
            self.broker().manager().find_exchange(&binding.exchange).await?;
            return Err(untrackable);
        }
        if binding.onward_exchange().is_some() {
            check_broadcast_routes(known.exchanges().values().map(Arc::as_ref), [binding].into_iter())
                .map_err(conflict)?;
        }
        self.put(&Item::Binding(binding.clone().into()), author).await?;
        self.broker().manager().bind(binding).await
    }

    pub async fn unbind(&mut self, binding: &Binding) -> Result<()> {
        let was_recorded = self.remove(binding_key(binding))?;
        forgiving(self.broker().manager().unbind(binding).await, was_recorded)
    }
}

pub(super) async fn declare_dead_letter_queue(broker: &Broker, queue: &Queue) -> Result<()> {
    let Some(name) = queue.dead_letter_queue() else { return Ok(()) };
    let declared = match queue.has_external_dead_letter_queue(broker.known().defaults()) {
        true => broker.manager().find_queue(name).await,
        false => broker.declare_dead_letter_queue(name).await,
    };
    declared.map_err(|error| error.at("dead_letter_queue"))
}

/// An entry can be deleted even if the broker has lost what it describes.
fn forgiving<T: Default>(deleted: Result<T>, was_recorded: bool) -> Result<T> {
    if was_recorded { if_present(deleted).map(Option::unwrap_or_default) } else { deleted }
}

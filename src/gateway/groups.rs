//! The groups of an ordered queue.

use super::{Paging, RequestContext, queue_name};
use crate::{
    access::Target,
    broker::Received,
    cluster::MessageFrame,
    components::groups::{GetGroup, ListGroups, UnblockGroup},
    config::Right,
    consume::{Group, GroupPage, GroupQuery, StateFilter, Unblock},
    error::{Result, quoted},
    message::{Death, NameFilter},
};

pub struct GroupFilter {
    pub state: Option<String>,
    pub name: NameFilter,
}

impl RequestContext {
    pub async fn groups(
        &self,
        broker: &str,
        queue: &str,
        filter: GroupFilter,
        paging: Paging<'_>,
    ) -> Result<GroupPage> {
        let queue = queue_name(queue)?;
        let backend = self.authorize(Right::Inspect, broker, Target::Queue(&queue))?;
        let (state, max) = (filter.state.as_deref().map(StateFilter::parse).transpose()?, self.page_size(&paging)?);
        let (query, relay) = (GroupQuery { state, name: filter.name, max, cursor: paging.cursor.into() }, self.relay());
        match backend.fill_window(&relay, self.gate(), &queue, self.limits().window).await? {
            Some(owner) => relay.call_idempotent(&owner, &ListGroups { broker: broker.into(), queue, query }).await,
            None => backend.groups_here(&queue, query).await,
        }
    }

    /// A group, and its first message.
    pub async fn group(&self, broker: &str, queue: &str, group: String) -> Result<(Group, Received)> {
        let (queue, relay) = (queue_name(queue)?, self.relay());
        let backend = self.authorize(Right::Inspect, broker, Target::Queue(&queue))?;
        let (group, MessageFrame(message)) =
            match backend.fill_window(&relay, self.gate(), &queue, self.limits().window).await? {
                Some(owner) => relay.call_idempotent(&owner, &GetGroup { broker: broker.into(), queue, group }).await?,
                None => backend.group_here(&queue, group).await?,
            };
        Ok((group, message))
    }

    pub async fn unblock_group(&self, broker: &str, queue: &str, mut unblock: Unblock) -> Result<()> {
        let queue = queue_name(queue)?;
        let backend = self.authorize(Right::Manage, broker, Target::Queue(&queue))?;
        unblock.reject_for = unblock.reject_for.map(|reason| Death::shorten(&reason).into());
        let action = if unblock.reject_for.is_some() { "reject" } else { "retry" };
        let subject = format!("the first message of group {} of {queue}", quoted(&unblock.group));
        let (audit, relay) = (self.audit(action, backend.broker.name(), subject), self.relay());
        let unblocked = async {
            match backend.fill_window(&relay, self.gate(), &queue, self.limits().window).await? {
                Some(owner) => {
                    relay.call_idempotent(&owner, &UnblockGroup { broker: broker.into(), queue, unblock }).await
                }
                None => backend.unblock_here(&queue, unblock).await,
            }
        };
        audit.finish(unblocked.await)
    }
}

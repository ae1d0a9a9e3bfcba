//! Creating, finding, changing and deleting queues, and their tags.

use axum::response::Response;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Call, Fault, Kind, Result,
    attributes::{self, CREATED, FIFO_SUFFIX, Values},
    batch::is_plain_name,
    done, reply, required, within,
};
use crate::{
    broker::if_present,
    catalog::QueueChange,
    gateway::QueueSettings,
    message::QueueName,
    topology::{MAX_TAGS, Queue, Tags},
};

const MAX_LISTED: u32 = 1000;

/// The fields of all these actions.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Input {
    queue_url: Option<String>,
    queue_name: Option<String>,
    queue_name_prefix: Option<String>,
    max_results: Option<i64>,
    next_token: Option<String>,
    attributes: Option<Values>,
    attribute_names: Option<Vec<String>>,
    /// `CreateQueue` spells it in lower case.
    #[serde(alias = "tags")]
    tags: Option<Tags>,
    tag_keys: Option<Vec<String>>,
}

/// An object with one field, or with none if that would be empty.
fn unless_empty(name: &str, values: &Values) -> Value {
    if values.is_empty() { json!({}) } else { json!({ name: values }) }
}

impl Call<'_> {
    async fn existing(&self, input: &Input) -> Result<QueueSettings> {
        Ok(self.context.find_queue(self.broker(), &Self::name_in("QueueUrl", input.queue_url.as_deref())?).await?)
    }

    pub(super) async fn create_queue(&self, input: Input) -> Result<Response> {
        let (name, values) = (required("QueueName", input.queue_name)?, input.attributes.unwrap_or_default());
        let is_fifo = values.get("FifoQueue").is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        let stem = if is_fifo { name.strip_suffix(FIFO_SUFFIX) } else { Some(&*name) };
        let answer = json!({ "QueueUrl": self.url_of(&name) });
        let invalid = || {
            Kind::InvalidParameterValue.with(match is_fifo || name.ends_with(FIFO_SUFFIX) {
                true => "A FIFO queue has the attribute FifoQueue, and a name of up to 75 letters, digits, hyphens or underscores and then .fifo",
                false => "Can only include alphanumeric characters, hyphens, or underscores. 1 to 80 in length",
            })
        };
        let queue_name = QueueName::new(&name).map_err(|_| invalid())?;
        // Workers create their queue at every start. That takes no grant to manage it, if it is as they want it.
        if let Some(queue) = if_present(self.context.find_queue(self.broker(), &queue_name).await)? {
            let differs = |name| {
                Kind::QueueNameExists.with(format!(
                    "A queue already exists with the same name and a different value for attribute {name}"
                ))
            };
            if is_fifo && !attributes::is_fifo(&queue) {
                return Err(differs("FifoQueue"));
            }
            let difference = attributes::difference(&values, &queue, &self.attributes(&queue, None))?;
            return difference.map_or_else(|| reply(&answer), |name| Err(differs(name)));
        }
        if !stem.is_some_and(is_plain_name) || name.len() > 80 {
            return Err(invalid());
        }
        let mut change =
            attributes::to_change(&attributes::defaults().into_iter().chain(values).collect(), is_fifo, true)?;
        self.check_dead_letter_target(&change, is_fifo).await?;
        change.sqs.insert(CREATED.into(), Some(Timestamp::now().as_microsecond().to_string()));
        change.tags = input.tags.into_iter().flatten().map(|(name, value)| (name, Some(value))).collect();
        self.context
            .declare_queue(self.broker(), &Queue { ordered: is_fifo, ..Queue::named(queue_name) }, &change)
            .await?;
        reply(&answer)
    }

    /// The gateway would declare one that is missing, and SQS does not.
    async fn check_dead_letter_target(&self, change: &QueueChange, is_fifo: bool) -> Result<()> {
        let Some(name) = &change.set.dead_letter_queue else { return Ok(()) };
        let reason = match if_present(self.context.find_queue(self.broker(), name).await)? {
            None => "Dead letter target does not exist.",
            Some(target) if attributes::is_fifo(&target) != is_fifo && !name.is_dead_letters() => {
                "The dead-letter queue must be of the same type as its source."
            }
            Some(_) => return Ok(()),
        };
        Err(Fault::parameter("RedrivePolicy", &**name, reason))
    }

    pub(super) async fn get_queue_url(&self, input: Input) -> Result<Response> {
        let name = QueueName::new(&required("QueueName", input.queue_name)?).map_err(|_| Fault::no_queue())?;
        self.context.find_queue(self.broker(), &name).await?;
        reply(&json!({ "QueueUrl": self.url_of(&name) }))
    }

    /// One page of queues' URLs. There is a token for the next only if the request gave `MaxResults`.
    fn page(&self, field: &str, names: impl Iterator<Item = QueueName>, input: &Input) -> Result<Value> {
        let max = within("MaxResults", input.max_results, 1, MAX_LISTED)?;
        let mut rest = names.filter(|name| input.next_token.as_deref().is_none_or(|last| **name > *last));
        let page: Vec<QueueName> = rest.by_ref().take(max.unwrap_or(MAX_LISTED) as usize).collect();
        let mut answer = json!({ field: page.iter().map(|name| self.url_of(name)).collect::<Vec<_>>() });
        if let Some(last) = max.and(rest.next()).and(page.last()) {
            answer["NextToken"] = json!(last);
        }
        Ok(answer)
    }

    pub(super) async fn list_queues(&self, input: Input) -> Result<Response> {
        let names =
            self.context.queue_names(self.broker(), input.queue_name_prefix.as_deref().unwrap_or_default()).await?;
        let page = self.page("QueueUrls", names.into_iter(), &input)?;
        if page["QueueUrls"] == json!([]) { done() } else { reply(&page) }
    }

    pub(super) async fn list_dead_letter_source_queues(&self, input: Input) -> Result<Response> {
        let name = self.existing(&input).await?.queue.name.clone();
        reply(&self.page("queueUrls", self.context.dead_letter_sources(self.broker(), &name)?.into_iter(), &input)?)
    }

    pub(super) async fn get_queue_attributes(&self, input: Input) -> Result<Response> {
        let (queue, names) = (self.existing(&input).await?, input.attribute_names.unwrap_or_default());
        names.iter().try_for_each(|name| attributes::check_name(name))?;
        let state = match attributes::needs_counts(&names) {
            true => Some(self.context.queue(self.broker(), &queue.queue.name).await?),
            false => None,
        };
        let mut values = self.attributes(&queue, state.as_ref());
        values.retain(|name, _| names.iter().any(|wanted| wanted == name || wanted == "All"));
        reply(&unless_empty("Attributes", &values))
    }

    pub(super) async fn set_queue_attributes(&self, input: Input) -> Result<Response> {
        let (queue, values) = (self.existing(&input).await?, required("Attributes", input.attributes)?);
        let is_fifo = attributes::is_fifo(&queue);
        let change = attributes::to_change(&values, is_fifo, queue.queue.sqs.get(CREATED).is_some())?;
        self.check_dead_letter_target(&change, is_fifo).await?;
        self.update(&queue, &change).await
    }

    async fn update(&self, queue: &QueueSettings, change: &QueueChange) -> Result<Response> {
        self.context.update_queue(self.broker(), &queue.queue.name, change).await?;
        done()
    }

    /// A gateway that is no replica can never be reached, so an SDK's retry would not help with that.
    pub(super) async fn purge_queue(&self, input: Input) -> Result<Response> {
        let name = Self::name_in("QueueUrl", input.queue_url.as_deref())?;
        match self.context.purge_queue(self.broker(), &name, true).await?.missed {
            Some(error) if error.code.is_transient() => {
                Err(Kind::ServiceUnavailable.with(format!("Some messages may be left: {}", error.detail)))
            }
            _ => done(),
        }
    }

    pub(super) async fn delete_queue(&self, input: Input) -> Result<Response> {
        self.context.delete_queue(self.broker(), &Self::name_in("QueueUrl", input.queue_url.as_deref())?).await?;
        done()
    }

    pub(super) async fn tag_queue(&self, input: Input) -> Result<Response> {
        let (queue, tags) =
            (self.existing(&input).await?, required("Tags", input.tags.filter(|tags| !tags.is_empty()))?);
        if tags.len() > MAX_TAGS {
            return Err(
                Kind::InvalidParameterValue.with(format!("Too many tags added for queue {}.", &*queue.queue.name))
            );
        }
        let tags = tags.into_iter().map(|(name, value)| (name, Some(value))).collect();
        self.update(&queue, &QueueChange { tags, ..QueueChange::default() }).await
    }

    pub(super) async fn untag_queue(&self, input: Input) -> Result<Response> {
        let (queue, keys) = (self.existing(&input).await?, input.tag_keys.unwrap_or_default());
        if keys.is_empty() {
            return Err(Kind::InvalidParameterValue.with("Tag keys must be between 1 and 128 characters in length."));
        }
        self.update(
            &queue,
            &QueueChange { tags: keys.into_iter().map(|key| (key, None)).collect(), ..QueueChange::default() },
        )
        .await
    }

    pub(super) async fn list_queue_tags(&self, input: Input) -> Result<Response> {
        let name = Self::name_in("QueueUrl", input.queue_url.as_deref())?;
        reply(&unless_empty("Tags", &self.context.queue(self.broker(), &name).await?.settings.tags))
    }
}

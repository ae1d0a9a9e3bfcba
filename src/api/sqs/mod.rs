//! Amazon SQS's JSON protocol, as a translation onto the same operations as the other two APIs.
//!
//! A request is told by its `X-Amz-Target` header, whatever its path, because some clients post to the queue's URL.

mod attributes;
mod batch;
mod content;
mod fault;
mod handle;
mod moves;
pub mod native_attributes;
mod queues;
mod receive;
mod send;
mod settle;
mod signature;
mod tries;

use axum::{
    extract::Request,
    http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, header::CONTENT_TYPE},
    response::{IntoResponse, Response},
};
use serde::{Serialize, de::DeserializeOwned};

pub use fault::Fault;
pub use signature::Signature;

use self::fault::Kind;
use super::{headers::values, routes::Class};
use crate::{
    config,
    error::quoted,
    gateway::{QueueSettings, RequestContext},
    json::json_object,
    message::QueueName,
};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");
const TARGET: &str = "x-amz-target";
const JSON: &str = "application/x-amz-json-1.0";
/// The longest DNS name, and a port.
const MAX_HOST: usize = 253 + ":65535".len();

type Result<T, E = Fault> = std::result::Result<T, E>;

pub struct Settings {
    config: config::Sqs,
    has_tls: bool,
}

/// One authenticated request.
pub struct Call<'a> {
    pub context: &'a RequestContext,
    pub settings: &'a Settings,
    pub host: &'a str,
    /// The one that the request was signed for.
    pub region: Option<&'a str>,
    pub headers: &'a HeaderMap,
    pub body: &'a [u8],
}

impl Settings {
    /// `None` if the API is turned off.
    pub fn of(config: &config::Config) -> Option<Self> {
        config.sqs.enabled.then(|| Self { config: config.sqs.clone(), has_tls: config.tls.is_some() })
    }
}

/// Whether an SQS client has sent it, in either protocol.
pub fn is_sqs(request: &Request) -> bool {
    let starts = |name, start: &str| {
        values(request.headers(), name).next().is_some_and(|it| it.as_bytes().starts_with(start.as_bytes()))
    };
    request.method() == Method::POST && (starts(TARGET, "AmazonSQS.") || starts("authorization", "AWS4-"))
}

/// The action's name. `None` in the older protocol, which has it in a form.
pub fn action(headers: &HeaderMap) -> Option<&str> {
    headers.get(TARGET)?.to_str().ok()?.strip_prefix("AmazonSQS.")
}

pub fn class_of(action: &str) -> Class {
    let starts = |words: &[&str]| words.iter().any(|word| action.starts_with(word));
    if starts(&["DeleteMessage", "ChangeMessageVisibility"]) {
        Class::Settling
    } else if starts(&["SendMessage", "ReceiveMessage", "Get", "List"]) {
        Class::Interruptible
    } else {
        Class::Standard
    }
}

/// For a signed request that names no action of SQS. An SDK that is given one endpoint for all services sends such ones too.
pub fn refuse(headers: &HeaderMap) -> Response {
    let service = Signature::of(headers).ok().map(|signature| signature.service).filter(|service| service != "sqs");
    let message = match service {
        Some(service) => format!(
            "This server speaks only SQS, and the request is for {}. Set its endpoint for SQS alone, as with AWS_ENDPOINT_URL_SQS.",
            service.to_uppercase()
        ),
        None => {
            "This server speaks only the JSON protocol of SQS, and not the Query protocol. Use a later AWS SDK.".into()
        }
    };
    if headers.contains_key(TARGET) {
        return Kind::InvalidAction.with(message).into_response();
    }
    let error = format!("<Type>Sender</Type><Code>InvalidAction</Code><Message>{message}</Message>");
    let xml = format!("<ErrorResponse><Error>{error}</Error></ErrorResponse>");
    (StatusCode::BAD_REQUEST, [(CONTENT_TYPE, "text/xml")], xml).into_response()
}

fn json(status: StatusCode, body: &impl Serialize) -> Response {
    let bytes = serde_json::to_vec(body).expect("answers have only string keys");
    (status, [(CONTENT_TYPE, HeaderValue::from_static(JSON))], bytes).into_response()
}

fn reply(body: &impl Serialize) -> Result<Response> {
    Ok(json(StatusCode::OK, body))
}

fn done() -> Result<Response> {
    reply(&serde_json::Map::new())
}

fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| Fault::missing(name))
}

/// Checks a number of the request.
fn within(name: &str, value: Option<i64>, least: u32, most: u32) -> Result<Option<u32>> {
    let check = |value: i64| {
        let reason = || Fault::parameter(name, value, format_args!("{name} must be >= {least} and <= {most}."));
        u32::try_from(value).ok().filter(|value| (least..=most).contains(value)).ok_or_else(reason)
    };
    value.map(check).transpose()
}

impl Call<'_> {
    pub async fn run(&self, action: &str) -> Result<Response> {
        match action {
            "SendMessage" => self.send_message(self.input()?).await,
            "SendMessageBatch" => self.send_message_batch(self.input()?).await,
            "ReceiveMessage" => self.receive_message(self.input()?).await,
            "DeleteMessage" => self.settle_one(self.input()?, settle::Verb::Delete).await,
            "DeleteMessageBatch" => self.settle_batch(self.input()?, settle::Verb::Delete).await,
            "ChangeMessageVisibility" => self.settle_one(self.input()?, settle::Verb::ChangeVisibility).await,
            "ChangeMessageVisibilityBatch" => self.settle_batch(self.input()?, settle::Verb::ChangeVisibility).await,
            // These are rare, and would make the future of every request larger.
            _ => Box::pin(self.manage(action)).await,
        }
    }

    async fn manage(&self, action: &str) -> Result<Response> {
        // A list of queues repeats it in each URL.
        if self.host.len() > MAX_HOST {
            return Err(Kind::InvalidParameterValue.with(format!("The Host header has at most {MAX_HOST} bytes.")));
        }
        match action {
            "CreateQueue" => self.create_queue(self.input()?).await,
            "GetQueueUrl" => self.get_queue_url(self.input()?).await,
            "ListQueues" => self.list_queues(self.input()?).await,
            "GetQueueAttributes" => self.get_queue_attributes(self.input()?).await,
            "SetQueueAttributes" => self.set_queue_attributes(self.input()?).await,
            "PurgeQueue" => self.purge_queue(self.input()?).await,
            "DeleteQueue" => self.delete_queue(self.input()?).await,
            "TagQueue" => self.tag_queue(self.input()?).await,
            "UntagQueue" => self.untag_queue(self.input()?).await,
            "ListQueueTags" => self.list_queue_tags(self.input()?).await,
            "ListDeadLetterSourceQueues" => self.list_dead_letter_source_queues(self.input()?).await,
            "StartMessageMoveTask" => self.start_move(self.input()?).await,
            "ListMessageMoveTasks" => self.list_moves(self.input()?).await,
            "CancelMessageMoveTask" => self.cancel_move(self.input()?).await,
            "AddPermission" | "RemovePermission" => {
                Err(Kind::UnsupportedOperation
                    .with("Access is set by the grants of tokens, and not by queue policies."))
            }
            _ => {
                Err(Kind::InvalidAction.with(format!("The action {} is not valid for this endpoint.", quoted(action))))
            }
        }
    }

    /// Unknown fields are ignored, as SQS does, because a later SDK may send more.
    fn input<T: DeserializeOwned>(&self) -> Result<T> {
        Ok(json_object("the JSON body", if self.body.trim_ascii().is_empty() { b"{}" } else { self.body })?)
    }

    fn broker(&self) -> &str {
        &self.settings.config.broker
    }

    /// The queue that a URL or an ARN ends in. Its host, account and region do not matter.
    fn name_in(field: &str, address: Option<&str>) -> Result<QueueName> {
        let address = required(field, address.map(str::trim).filter(|address| !address.is_empty()))?;
        let name = match address.strip_prefix("arn:") {
            Some(arn) => arn.splitn(5, ':').last().unwrap_or_default().into(),
            None => {
                let last = address.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
                percent_encoding::percent_decode_str(last).decode_utf8_lossy()
            }
        };
        QueueName::new(&name).map_err(|_| Fault::no_queue())
    }

    fn queue_at(&self, url: Option<&str>) -> Result<QueueSettings> {
        Ok(self.context.queue_settings(self.broker(), &Self::name_in("QueueUrl", url)?)?)
    }

    fn url_of(&self, queue: &str) -> String {
        const ESCAPED: &percent_encoding::AsciiSet =
            &percent_encoding::NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');
        let (Settings { config, has_tls }, name) =
            (self.settings, percent_encoding::utf8_percent_encode(queue, ESCAPED));
        match &config.public_url {
            Some(url) => format!("{}/{}/{name}", url.0.trim_end_matches('/'), config.account_id),
            None => format!("{}://{}/{}/{name}", if *has_tls { "https" } else { "http" }, self.host, config.account_id),
        }
    }

    fn arn_of(&self, queue: &str) -> String {
        format!("arn:aws:sqs:{}:{}:{queue}", self.region.unwrap_or("us-east-1"), self.settings.config.account_id)
    }
}

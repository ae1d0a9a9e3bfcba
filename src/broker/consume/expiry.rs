//! Finds out whether the broker deletes a queue when it is unused. One that cannot be cleared of that is taken to expire.
//!
//! AMQP cannot read a queue's settings, but a refused declaration names the first that differs, with its value. So without
//! the management API, this declares an unmanaged queue, and adopts each setting that RabbitMQ compares ahead of
//! `x-expires`. An invalid length limit keeps the declaration from ever succeeding.

use std::{collections::HashMap, time::Duration};

use lapin::options::QueueDeclareOptions;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    broker::{
        Broker, Manager,
        wire::{
            error::{ACCESS_REFUSED, AmqpError, INTERNAL_ERROR, call},
            fields,
            unquotable::Quoting,
        },
    },
    error::Result,
    message::{Headers, QueueName, Value},
    topology::Queue,
};

const COMPARED_EARLIER: [&str; 3] = ["x-dead-letter-exchange", "x-dead-letter-routing-key", "x-dead-letter-strategy"];
/// Stands for a value that the broker does not tell.
const UNREAD_EXPIRY: Duration = Duration::from_secs(1);
/// Each look leaves errors in the broker's log, so its result is kept for this long.
const REMEMBER_FOR: Duration = Duration::from_secs(600);
const MAX_REMEMBERED: usize = 10_000;

#[derive(Default)]
pub struct ExpiryCheck(Mutex<HashMap<QueueName, (Instant, Option<Duration>)>>);

impl Broker {
    /// `arguments` are those of a managed queue.
    pub(super) async fn expiry_of(&self, queue: &QueueName, arguments: Option<&Headers>) -> Result<Option<Duration>> {
        if let Some(check) = &self.policy_check
            && let Ok(settings) = check.queue_settings(queue).await
        {
            return Ok(settings
                .values("expires")
                .map(|it| it.as_u64().map_or(UNREAD_EXPIRY, Duration::from_millis))
                .min());
        }
        match arguments {
            Some(arguments) => Ok(Queue::expiry_in(arguments)),
            None => self.expiries.expiry_of(&self.manager, queue).await,
        }
    }
}

impl ExpiryCheck {
    async fn expiry_of(&self, manager: &Manager, queue: &QueueName) -> Result<Option<Duration>> {
        if let Some((_, expiry)) = self.0.lock().get(queue).filter(|(at, _)| at.elapsed() < REMEMBER_FOR) {
            return Ok(*expiry);
        }
        let expiry = ask(manager, queue).await.map_err(|error| manager.explain(&error))?;
        let mut remembered = self.0.lock();
        if remembered.len() >= MAX_REMEMBERED {
            remembered.clear();
        }
        remembered.insert(queue.clone(), (Instant::now(), expiry));
        Ok(expiry)
    }
}

async fn ask(manager: &Manager, queue: &QueueName) -> Result<Option<Duration>, AmqpError> {
    if Quoting::Declaration(queue).is_unquotable() {
        return Ok(Some(UNREAD_EXPIRY));
    }
    let mut options = QueueDeclareOptions { durable: true, ..Default::default() };
    let mut arguments = Headers::from([("x-max-length".into(), Value::Int(-1))]);
    loop {
        let table = fields::table(&arguments);
        let declared = manager.on_channel(false, |channel| async move {
            call(channel.queue_declare((**queue).into(), options, table)).await
        });
        let refusal = match declared.await {
            // The user lacks the `configure` permission, or the broker named the queue.
            Err(error) if error.code == Some(ACCESS_REFUSED) => return Ok(Some(UNREAD_EXPIRY)),
            Err(error) if error.closed_channel() => error,
            // The refusal quoted a long value that is not ASCII. Asking again would close another connection.
            Err(error) if error.code == Some(INTERNAL_ERROR) => return Ok(Some(UNREAD_EXPIRY)),
            other => return other.map(|_| None),
        };
        match (refusal.inequivalent_setting(), current_value(&refusal.text)) {
            (Some("durable"), _) if options.durable => options.durable = false,
            (Some("auto_delete"), _) if !options.auto_delete => options.auto_delete = true,
            (Some("x-expires"), millis) => {
                let millis = millis.and_then(|millis| millis.parse().ok());
                return Ok(Some(millis.map_or(UNREAD_EXPIRY, Duration::from_millis)));
            }
            (Some(name), Some(value)) if COMPARED_EARLIER.contains(&name) && !arguments.contains_key(name) => {
                arguments.insert(name.into(), Value::Text(value.into()));
            }
            // What follows cannot be read either, and it is safer to expect an expiry.
            (Some(name), None) if COMPARED_EARLIER.contains(&name) => return Ok(Some(UNREAD_EXPIRY)),
            _ => return Ok(None),
        }
    }
}

fn current_value(refusal: &str) -> Option<&str> {
    let (_, rest) = refusal.rsplit_once("but current is ")?;
    let (value, _) = rest.strip_prefix("the value '")?.rsplit_once("' of type")?;
    Some(value)
}

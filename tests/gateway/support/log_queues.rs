//! Deletes the log queues that ended gateways leave on the shared node. Otherwise each batch of the shared log would go to
//! hundreds of them.
//!
//! They are unbound first. On RabbitMQ 3.10, a queue that expires while it is bound can close the connection of any
//! gateway that is sending to it.

use std::{sync::OnceLock, thread, time::Duration};

use lapin::options::{QueueDeclareOptions, QueueDeleteOptions};
use tokio::{runtime, sync::mpsc, time::sleep};

use super::{Amqp, Value, table};

/// Time for a test to start the gateway again.
const KEEP_FOR: Duration = Duration::from_secs(20);

static ENDED: OnceLock<mpsc::UnboundedSender<String>> = OnceLock::new();

pub fn start_deleting(url: String) {
    let (ended, mut queues) = mpsc::unbounded_channel();
    ENDED.set(ended).unwrap();
    let run = async move {
        while let Some(queue) = queues.recv().await {
            tokio::spawn(delete_if_unread(url.clone(), queue));
        }
    };
    thread::spawn(|| runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(run));
}

/// Takes the log output of a gateway that has ended.
pub fn delete_later(output: &str) {
    let line = output.lines().rfind(|line| line.contains("reading the shared log"));
    if let (Some(line), Some(ended)) = (line, ENDED.get()) {
        let fields: Value = serde_json::from_str(line).unwrap_or_default();
        fields["queue"].as_str().into_iter().for_each(|queue| ended.send(queue.into()).unwrap());
    }
}

/// It fails if the queue is on another node or vhost.
async fn delete_if_unread(url: String, queue: String) -> lapin::Result<()> {
    sleep(KEEP_FOR).await;
    let amqp = Amqp::to(&url).await;
    let (channel, name) = (&amqp.channel, || queue.as_str().into());
    let passive = QueueDeclareOptions { passive: true, ..Default::default() };
    if channel.queue_declare(name(), passive, table(&[])).await?.consumer_count() == 0 {
        channel.queue_unbind(name(), "consign.log".into(), "".into(), table(&[])).await?;
        // For the sends that were routed already.
        sleep(Duration::from_secs(2)).await;
        channel.queue_delete(name(), QueueDeleteOptions::default()).await?;
    }
    Ok(())
}

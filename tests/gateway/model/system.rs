//! The gateways under test, and each request in the form of either API.

use std::env;

use super::{reference::MAX_DELIVERIES, steps::Verb};
use crate::support::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Api {
    Native,
    Sqs,
}

#[derive(Clone, Copy, Debug)]
pub struct Variant {
    pub api: Api,
    pub is_ordered: bool,
    pub gateways: usize,
}

pub struct System {
    pub variant: Variant,
    pub gateways: Vec<Gateway>,
}

/// One queue, through one gateway.
pub struct Client {
    pub http: Http,
    pub variant: Variant,
    pub queue: String,
}

pub struct Lease {
    pub id: String,
    pub attempt: u64,
    pub receipt: String,
}

/// In seconds, longer than any run.
pub const LONG: u64 = 600;

impl System {
    pub async fn start(variant: Variant) -> Self {
        let mut setup = Setup::isolated().await;
        if let Ok(binary) = env::var("MODEL_BINARY") {
            setup = setup.program(&[&binary]);
        }
        let gateways = if variant.gateways == 1 { vec![setup.start().await] } else { replicas(setup).await.into() };
        let system = Self { variant, gateways };
        system.until_all_see_each_other().await;
        system
    }

    /// A lone gateway keeps its journal, because nothing else knows what that does.
    pub async fn restart(&mut self, index: usize, keeps_journal: bool) {
        self.gateways[index].stop().await;
        let setup = self.gateways[index].setup.clone();
        let setup = if keeps_journal || self.gateways.len() == 1 { setup } else { setup.in_new_folder() };
        self.gateways[index] = setup.start().await;
        self.until_all_see_each_other().await;
    }

    async fn until_all_see_each_other(&self) {
        for (index, gateway) in self.gateways.iter().enumerate() {
            for (_, node) in (0..self.gateways.len()).zip(["a", "b", "c"]).filter(|(other, _)| *other != index) {
                sees(gateway, node, "up").await;
            }
        }
    }
}

fn arn(queue: &str) -> String {
    format!("arn:aws:sqs:us-east-1:000000000000:{queue}")
}

impl Client {
    pub fn is_sqs(&self) -> bool {
        self.variant.api == Api::Sqs
    }

    pub fn at(&self, queue: &str) -> Self {
        Self { http: self.http.clone(), variant: self.variant, queue: queue.into() }
    }

    pub fn path(&self, rest: &str) -> String {
        format!("/v1/queues/{}{rest}", self.queue)
    }

    pub async fn sqs(&self, action: &str, mut body: Value) -> Answer {
        body["QueueUrl"] = json!(self.queue);
        self.http.sqs(action, body).await
    }

    pub async fn create(&self) {
        if self.is_sqs() {
            let attributes = json!({"FifoQueue": self.variant.is_ordered.to_string()});
            self.sqs("CreateQueue", json!({"QueueName": self.queue, "Attributes": attributes})).await.expect(200);
        } else {
            let settings = json!({"ordered": self.variant.is_ordered, "max_deliveries": MAX_DELIVERIES});
            self.http.put(&self.path(""), settings).await.expect(201);
        }
    }

    pub async fn set_dead_letter_queue(&self, name: &str) {
        if self.is_sqs() {
            let policy = json!({"deadLetterTargetArn": arn(name), "maxReceiveCount": MAX_DELIVERIES}).to_string();
            self.sqs("SetQueueAttributes", json!({"Attributes": {"RedrivePolicy": policy}})).await.expect(200);
        } else {
            self.http.patch(&self.path(""), json!({"dead_letter_queue": name})).await.expect(200);
        }
    }

    pub async fn delete(&self) {
        match self.variant.api {
            Api::Native => self.http.send("DELETE", &self.path(""), json!({})).await.expect(200),
            Api::Sqs => self.sqs("DeleteQueue", json!({})).await.expect(200),
        };
    }

    /// Returns its id.
    pub async fn publish(&self, group: Option<&str>, delay: u64) -> String {
        if self.is_sqs() {
            let key = group.map(|_| unique("key"));
            let body = json!({"MessageBody": "x", "DelaySeconds": delay, "MessageGroupId": group, "MessageDeduplicationId": key});
            return text(&self.sqs("SendMessage", body).await.expect(200)["MessageId"]).into();
        }
        let query = group.map_or(format!("delay={delay}s"), |group| format!("group={group}"));
        text(&self.http.post(&self.path(&format!("/messages?{query}")), &[], "x").await.expect(201)["id"]).into()
    }

    pub async fn pull(&self, max: usize, wait: u64) -> Vec<Lease> {
        if !self.is_sqs() {
            let options = json!({"max": max, "wait": format!("{wait}s"), "visibility": format!("{LONG}s")});
            let lease = |it: &Value| Lease {
                id: text(&it["id"]).into(),
                attempt: it["attempt"].as_u64().unwrap(),
                receipt: text(&it["receipt"]).into(),
            };
            return self.http.pull(&self.queue, options).await.iter().map(lease).collect();
        }
        let options = json!({"MaxNumberOfMessages": max, "WaitTimeSeconds": wait, "VisibilityTimeout": LONG, "AttributeNames": ["All"]});
        let lease = |it: &Value| Lease {
            id: text(&it["MessageId"]).into(),
            attempt: text(&it["Attributes"]["ApproximateReceiveCount"]).parse().unwrap(),
            receipt: text(&it["ReceiptHandle"]).into(),
        };
        self.sqs("ReceiveMessage", options).await.expect(200)["Messages"]
            .as_array()
            .into_iter()
            .flatten()
            .map(lease)
            .collect()
    }

    /// `seconds` is the new visibility, or the backoff. SQS has only an ack, an extension and a nack with no backoff.
    pub async fn settle(&self, receipt: &str, verb: Verb, seconds: u64) -> Answer {
        if self.is_sqs() {
            let action = if verb == Verb::Ack { "DeleteMessage" } else { "ChangeMessageVisibility" };
            return self.sqs(action, json!({"ReceiptHandle": receipt, "VisibilityTimeout": seconds})).await;
        }
        let (path, mut body) = match verb {
            Verb::Ack => ("ack", json!({})),
            Verb::Release => ("release", json!({})),
            Verb::Reject => ("reject", json!({})),
            Verb::Extend => ("extend", json!({"visibility": format!("{seconds}s")})),
            Verb::Nack | Verb::BackOff => ("nack", json!({"delay": format!("{seconds}s")})),
        };
        body["receipts"] = json!([receipt]);
        self.http.on(&self.queue, path, body).await
    }

    /// The ready, leased, retrying, scheduled and dead messages. `None` if the answer says that it is incomplete, or if SQS
    /// gives other numbers.
    pub async fn counts(&self) -> Option<[u64; 5]> {
        let state = self.http.get(&self.path("")).await.expect(200);
        let counts @ [ready, leased, retrying, scheduled, _] =
            ["ready", "leased", "retrying", "scheduled", "dead"].map(|name| state[name].as_u64().unwrap_or(0));
        if self.is_sqs() {
            let answer = self.sqs("GetQueueAttributes", json!({"AttributeNames": ["All"]})).await.expect(200);
            let count =
                |end| text(&answer["Attributes"][format!("ApproximateNumberOfMessages{end}")]).parse::<u64>().unwrap();
            (["", "NotVisible", "Delayed"].map(count) == [ready, leased + retrying, scheduled]).then_some(())?;
        }
        (state["incomplete"] != true).then_some(counts)
    }

    /// Returns how many it moved. `holders` are the queue's dead-letter queues, oldest first.
    pub async fn redrive(&self, holders: &[String]) -> u64 {
        if !self.is_sqs() {
            let answer = self.http.json(&self.path("/dead/redrive"), json!({"all": true})).await.expect(200);
            return answer["count"].as_u64().unwrap();
        }
        let mut moved = 0;
        for holder in holders {
            // One that is empty soon stops being a dead-letter queue.
            if self.http.depths(holder).await[0] == 0 {
                continue;
            }
            let source = json!({"SourceArn": arn(holder)});
            let task = async || self.sqs("ListMessageMoveTasks", source.clone()).await.expect(200)["Results"][0].take();
            self.sqs("StartMessageMoveTask", source.clone()).await.expect(200);
            eventually("the move ends", async || task().await["Status"] != "RUNNING").await;
            let task = task().await;
            assert_eq!(task["Status"], "COMPLETED", "{task}");
            moved += task["ApproximateNumberOfMessagesMoved"].as_u64().unwrap();
        }
        moved
    }
}

//! Keeps the configured topology and the gateway's own queues declared.
//!
//! A link declares them before it comes up, so nothing is sent or pulled before they exist. After that they are
//! declared again every `check_interval`, because operators and policies delete things.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::topology::{self, Declaration};
use crate::{
    broker::{Manager, wire::error::AmqpError},
    message::QueueName,
    topology::Topology,
};

/// How long a repair is reported, so that an alert about it outlasts a scrape interval.
const REPORT_REPAIR_FOR: Duration = Duration::from_secs(60);
/// A pause is at least this many times as long as the pass before it, which bounds the load from a large topology.
const PAUSE_FACTOR: u32 = 10;

pub struct Declarer {
    manager: Arc<Manager>,
    topology: Arc<Topology>,
    /// The subjects that have been declared. It is locked during a pass, so passes take turns.
    declared: tokio::sync::Mutex<HashSet<String>>,
    findings: Mutex<Findings>,
}

#[derive(Default)]
struct Findings {
    conflicts: Vec<String>,
    /// The subjects of those.
    in_conflict: HashSet<String>,
    /// What the config uses without declaring it, and does not exist.
    missing: Vec<String>,
    /// What has been found deleted, and when.
    deleted: BTreeMap<String, Instant>,
}

impl Declarer {
    pub fn new(manager: Arc<Manager>, topology: Arc<Topology>) -> Self {
        Self { manager, topology, declared: tokio::sync::Mutex::default(), findings: Mutex::default() }
    }

    /// What the broker would not accept.
    pub fn conflicts(&self) -> Vec<String> {
        self.findings.lock().conflicts.clone()
    }

    pub fn is_in_conflict(&self, queue: &QueueName) -> bool {
        self.findings.lock().in_conflict.contains(&queue.to_string())
    }

    /// What is missing, and what was missing recently.
    pub fn drift(&self) -> Vec<String> {
        let mut findings = self.findings.lock();
        findings.deleted.retain(|_, at| at.elapsed() < REPORT_REPAIR_FOR);
        let deleted =
            findings.deleted.keys().map(|subject| format!("{subject} had been deleted, and is declared again"));
        findings.missing.iter().cloned().chain(deleted).collect()
    }

    /// Reports that something configured does not exist. The next pass declares it.
    pub fn note_deleted(&self, subject: String) {
        self.findings.lock().deleted.insert(subject, Instant::now());
    }

    pub fn found_deleted_at(&self, subject: &str) -> Option<Instant> {
        self.findings.lock().deleted.get(subject).copied()
    }

    pub async fn declare_repeatedly(&self, interval: Duration) {
        let mut pause = interval;
        loop {
            sleep(pause).await;
            let began = Instant::now();
            pause = match self.declare().await {
                Ok(()) => interval.max(began.elapsed() * PAUSE_FACTOR).min(interval * PAUSE_FACTOR),
                Err(_) => interval,
            };
        }
    }

    /// Fails only if the broker cannot be reached. One conflict does not stop the rest from being declared.
    pub async fn declare(&self) -> Result<(), AmqpError> {
        let mut declared = self.declared.lock().await;
        let (mut conflicts, mut in_conflict, mut missing) = (Vec::new(), HashSet::new(), Vec::new());
        for declaration in topology::declarations(&self.topology) {
            let subject = declaration.subject();
            // Asking for what does not exist leaves an error in the broker's log, so the first pass does not ask.
            if declared.contains(&subject) && self.is_missing(&declaration).await? {
                tracing::warn!(subject, "it was deleted from the broker; declaring it again");
                self.note_deleted(subject.clone());
            }
            match self.ask(|| self.manager.run(&declaration)).await? {
                Ok(()) => drop(declared.insert(subject)),
                Err(error) => {
                    declared.remove(&subject);
                    in_conflict.insert(subject);
                    conflicts.push(declaration.explain(&error));
                }
            }
        }
        for external in topology::undeclared(&self.topology) {
            if self.is_missing(&external.declaration()).await? {
                missing.push(external.explain_missing());
            }
        }

        let mut findings = self.findings.lock();
        for conflict in conflicts.iter().filter(|conflict| !findings.conflicts.contains(conflict)) {
            tracing::error!("topology-conflict: {conflict}");
        }
        if conflicts.is_empty() && !findings.conflicts.is_empty() {
            tracing::info!("the topology is now as configured");
        }
        (findings.conflicts, findings.in_conflict, findings.missing) = (conflicts, in_conflict, missing);
        Ok(())
    }

    async fn is_missing(&self, declaration: &Declaration<'_>) -> Result<bool, AmqpError> {
        Ok(self.ask(|| self.manager.look_up(declaration)).await?.is_err_and(|error| error.is_not_found()))
    }

    /// The inner result is the broker's answer, and the outer one fails if there is no connection. A refusal can close
    /// the connection, so a request that finds it closed gets a second try.
    async fn ask<F>(&self, request: impl Fn() -> F) -> Result<Result<(), AmqpError>, AmqpError>
    where
        F: Future<Output = Result<(), AmqpError>>,
    {
        let mut is_first_try = true;
        loop {
            self.manager.wait_for_link().await?;
            match request().await {
                Err(error) if error.is_connection_lost() && is_first_try => is_first_try = false,
                Err(error) if error.is_connection_lost() => return Err(error),
                answer => return Ok(answer),
            }
        }
    }
}

//! Compares a broker with the config, and changes nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    permissions::{self, BrokerPermission},
    policies::PolicyCheck,
    topology::{self, Declaration},
};
use crate::{
    broker::{
        ManagementApi, Nodes,
        link::{
            connection::{Channel, Connection},
            nodes::Node,
        },
        wire::error::{AmqpError, NOT_FOUND, call},
    },
    config,
    topology::Topology,
};

const NAMES_SHOWN: usize = 3;

#[derive(Default)]
pub struct CheckReport {
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

/// A channel that is replaced whenever a refusal has closed it.
struct Prober<'a> {
    node: &'a Node,
    channel: Channel,
}

pub async fn check_broker(nodes: &Nodes, settings: &config::Broker, topology: &Topology) -> CheckReport {
    let (mut report, mut reachable) = (CheckReport::default(), None);
    for node in nodes.0.iter() {
        match node.connect("check").await {
            Ok((connection, version)) => {
                let _ = call(connection.close(200, "done".into())).await;
                let version = version.map(|[major, minor, _]| format!(", RabbitMQ {major}.{minor}"));
                report.notes.push(format!("{} accepts the login{}", node.address(), version.unwrap_or_default()));
                reachable.get_or_insert(node);
            }
            Err(error) => report.problems.push(format!("no connection to {}: {error}", node.address())),
        }
    }
    if let Some(node) = reachable
        && let Err(error) = report.inspect(node, topology).await
    {
        report.problems.push(format!("the topology could not be compared: {error}"));
    }
    match ManagementApi::new(settings, nodes).map(|api| PolicyCheck::new(api, topology)) {
        Some(policies) => {
            match policies.check(&topology.queues.values().cloned().map(Into::into).collect::<Vec<_>>()).await {
                Ok(problems) if problems.is_empty() => report.notes.push("no policy or limit does harm".into()),
                Ok(problems) => report.problems.extend(problems),
                Err(cause) => report.problems.push(cause),
            }
        }
        None => report.notes.push("policies and limits were not checked; that needs management_url".into()),
    }
    report
}

impl CheckReport {
    async fn inspect(&mut self, node: &Node, topology: &Topology) -> Result<(), AmqpError> {
        let mut prober = Prober { node, channel: Connection::connect(node, "check").await?.first_channel().await? };
        self.problems.extend(prober.refused(permissions::required(topology)).await?);
        self.notes.extend(prober.refused(permissions::optional(topology)).await?);
        self.compare(&mut prober, topology).await?;
        prober.channel.connection.close().await;
        Ok(())
    }

    /// Declaring what exists changes nothing, and is the only way in which AMQP compares settings.
    async fn compare(&mut self, prober: &mut Prober<'_>, topology: &Topology) -> Result<(), AmqpError> {
        let mut missing = 0;
        let cannot_look =
            |declaration: &Declaration, error| format!("{} cannot be looked at: {error}", declaration.subject());
        for declaration in topology::declarations(topology)
            .into_iter()
            .filter(|declaration| !matches!(declaration, Declaration::Binding(_)))
        {
            let channel = prober.channel().await?;
            match declaration.find(channel).await {
                Ok(()) => {
                    self.problems.extend(declaration.run(channel).await.err().map(|error| declaration.explain(&error)))
                }
                Err(AmqpError { code: Some(NOT_FOUND), .. }) => missing += 1,
                Err(error) => self.problems.push(cannot_look(&declaration, error)),
            }
        }
        for external in topology::undeclared(topology) {
            match external.declaration().find(prober.channel().await?).await {
                Ok(()) => {}
                Err(AmqpError { code: Some(NOT_FOUND), .. }) => self.problems.push(external.explain_missing()),
                Err(error) => self.problems.push(cannot_look(&external.declaration(), error)),
            }
        }
        self.notes.push(format!("{missing} queues and exchanges are missing, and will be declared at the start"));
        Ok(())
    }
}

impl Prober<'_> {
    async fn channel(&mut self) -> Result<&Channel, AmqpError> {
        if !self.channel.is_open() {
            self.channel = match self.channel.connection.open_channel().await {
                Some(Ok(channel)) => channel,
                _ => Connection::connect(self.node, "check").await?.first_channel().await?,
            };
        }
        Ok(&self.channel)
    }

    /// One text for each kind of permission that is lacking.
    async fn refused(&mut self, wanted: BTreeSet<(BrokerPermission, String)>) -> Result<Vec<String>, AmqpError> {
        let mut refused = BTreeMap::<BrokerPermission, Vec<String>>::new();
        for (permission, name) in wanted {
            if permission.is_refused(self.channel().await?, &name).await {
                refused.entry(permission).or_default().push(format!("{name:?}"));
            }
        }
        let (user, _) = self.node.login();
        let describe = |(permission, mut names): (BrokerPermission, Vec<String>)| {
            let more = names.split_off(names.len().min(NAMES_SHOWN)).len();
            let more = if more > 0 { format!(" and {more} more") } else { String::new() };
            format!("user {user:?} lacks the {} permission on {}{more}", permission.name(), names.join(", "))
        };
        Ok(refused.into_iter().map(describe).collect())
    }
}

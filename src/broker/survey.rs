//! Compares a broker with the config, and changes nothing.

use super::{
    Nodes,
    connect::{Fault, NOT_FOUND, Node, call},
    topology::{self, Step},
};
use crate::config::Topology;

#[derive(Default)]
pub struct Survey {
    pub notes: Vec<String>,
    pub problems: Vec<String>,
}

pub async fn survey(nodes: &Nodes, topology: &Topology) -> Survey {
    let (mut survey, mut reachable) = (Survey::default(), None);
    for node in nodes.0.iter() {
        match node.connect("check").await {
            Ok(connection) => {
                let _ = call(connection.close(200, "done".into())).await;
                let version = node.version().await.map(|(major, minor)| format!(", RabbitMQ {major}.{minor}"));
                survey.notes.push(format!("{} accepts the login{}", node.address(), version.unwrap_or_default()));
                reachable.get_or_insert(node);
            }
            Err(fault) => survey.problems.push(format!("no connection to {}: {fault}", node.address())),
        }
    }
    if let Some(node) = reachable
        && let Err(fault) = compare(node, topology, &mut survey).await
    {
        survey.problems.push(format!("the topology could not be compared: {fault}"));
    }
    survey
}

/// Declaring what exists changes nothing, and is the only way in which AMQP compares settings.
async fn compare(node: &Node, topology: &Topology, survey: &mut Survey) -> Result<(), Fault> {
    let mut connection = node.connect("check").await?;
    let (mut channel, mut missing) = (call(connection.create_channel()).await?, 0);
    let foreign = topology::undeclared(topology);
    let steps = topology::steps(topology).into_iter().filter(|step| !matches!(step, Step::Binding(_)));
    for (step, ours) in steps.map(|step| (step, true)).chain(foreign.iter().map(|it| (it.step(), false))) {
        if !channel.status().connected() {
            // A channel id that the broker closed must not come round again.
            if channel.id() >= connection.configuration().channel_max() || !connection.status().connected() {
                connection = node.connect("check").await?;
            }
            channel = call(connection.create_channel()).await?;
        }
        match step.find(&channel).await {
            Ok(()) if ours => survey.problems.extend(step.run(&channel).await.err().map(|fault| step.explain(&fault))),
            Ok(()) => {}
            Err(Fault { code: Some(NOT_FOUND), .. }) if ours => missing += 1,
            Err(Fault { code: Some(NOT_FOUND), .. }) => {
                survey.problems.push(format!("{} does not exist, and the config does not declare it", step.subject()));
            }
            Err(fault) => survey.problems.push(format!("{} cannot be looked at: {fault}", step.subject())),
        }
    }
    survey.notes.push(format!("{missing} queues and exchanges are missing, and will be declared at the start"));
    let _ = call(connection.close(200, "done".into())).await;
    Ok(())
}

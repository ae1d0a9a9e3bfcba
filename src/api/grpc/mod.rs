//! The gRPC services, with health and reflection.

mod admin;
mod consume;
mod dead;
mod find;
mod gateway_status;
mod input;
mod listen;
mod messages;
mod policy;
mod publish;
mod schedules;
mod status;
mod topology;

use std::{sync::Arc, time::Duration};

use axum::extract::Request;
use tokio::time::Instant;
use tonic::{metadata::MetadataMap, server::NamedService};
use tonic_health::ServingStatus;

use self::input::InputKind;
use super::{
    admission::Attached,
    routes::{Class, Handler, Routes},
};
use crate::{
    gateway::{Gateway, RequestContext},
    proto::{
        DESCRIPTORS,
        v1::{
            admin_service_server::{self, AdminServiceServer},
            consume_service_server::{self, ConsumeServiceServer},
            publish_service_server::{self, PublishServiceServer},
        },
    },
};

/// gRPC clients refuse a response above 4 MiB by default, and its leases would then expire unseen.
const MAX_RESPONSE_BYTES: usize = 3 << 20;

/// Matches every method of a service that is not listed by name.
const OTHER_METHODS: &str = "{*method}";

type Reply<T> = Result<tonic::Response<T>, tonic::Status>;

/// A method's name, how admission treats it, and how its input is limited.
type Method = (&'static str, Class, InputKind);

const STANDARD: Method = (OTHER_METHODS, Class::Standard, InputKind::Unary);
const INTERRUPTIBLE: Method = (OTHER_METHODS, Class::Interruptible, InputKind::Unary);
const PUBLISH: [Method; 5] = [
    ("Request", Class::Interruptible, InputKind::Publish),
    ("Publish", Class::Interruptible, InputKind::Publish),
    ("PublishBatch", Class::Interruptible, InputKind::Publish),
    ("PublishStream", Class::Interruptible, InputKind::PublishStream),
    STANDARD,
];
const ADMIN: [Method; 3] = [
    ("GetStatus", Class::Monitoring, InputKind::Unary),
    ("ImportJournal", Class::Standard, InputKind::Import),
    STANDARD,
];
const READING: [&str; 13] = [
    "ListQueues",
    "GetQueue",
    "ListGroups",
    "GetGroup",
    "GetCatalog",
    "ListSchedules",
    "GetSchedule",
    "ListExchanges",
    "GetExchange",
    "ListBindings",
    "FindMessages",
    "ListDeadLetters",
    "ListMessages",
];
const SETTLING: [&str; 5] = ["Ack", "Extend", "Nack", "Release", "Reject"];
const HEALTH: [Method; 2] =
    [("Check", Class::GrpcProbe, InputKind::Health), (OTHER_METHODS, Class::Public, InputKind::Health)];
const REFLECTION: [Method; 1] = [(OTHER_METHODS, Class::Interruptible, InputKind::Stream)];

#[derive(Clone)]
struct Service;

/// Protobuf sends an unset number as 0.
fn nonzero(count: u32) -> Option<u32> {
    (count > 0).then_some(count)
}

/// Splits a call into its context and its message.
fn unpack<T>(request: tonic::Request<T>) -> (RequestContext, T) {
    (Attached::to(request.extensions()).context.clone(), request.into_inner())
}

pub async fn add_routes(routes: Routes, gateway: Arc<Gateway>) -> Routes {
    let (reporter, health) = tonic_health::server::health_reporter();
    let report = async move |status| {
        for name in [
            "",
            publish_service_server::SERVICE_NAME,
            consume_service_server::SERVICE_NAME,
            admin_service_server::SERVICE_NAME,
        ] {
            reporter.set_service_status(name, status).await;
        }
    };
    report(ServingStatus::Serving).await;
    tokio::spawn(async move {
        loop {
            gateway.monitor().until_not_serving().await;
            report(ServingStatus::NotServing).await;
            gateway.monitor().until_serving().await;
            report(ServingStatus::Serving).await;
        }
    });

    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let consume = SETTLING.map(|name| (name, Class::Settling, InputKind::Unary)).into_iter();
    let consume = consume.chain([("Reply", Class::Settling, InputKind::Reply), INTERRUPTIBLE]);
    let admin = READING.map(|name| (name, Class::Interruptible, InputKind::Unary)).into_iter().chain(ADMIN);
    let routes = add(routes, PublishServiceServer::new(Service).max_decoding_message_size(usize::MAX), PUBLISH);
    let routes = add(routes, ConsumeServiceServer::new(Service).max_decoding_message_size(usize::MAX), consume);
    let routes = add(routes, AdminServiceServer::new(Service), admin);
    let routes = add(routes, health, HEALTH);
    let routes = add(routes, reflection().build_v1().expect("the descriptors are valid"), REFLECTION);
    add(routes, reflection().build_v1alpha().expect("the descriptors are valid"), REFLECTION)
}

fn add<S>(routes: Routes, service: S, methods: impl IntoIterator<Item = Method>) -> Routes
where
    S: tonic::codegen::Service<Request, Error = std::convert::Infallible> + NamedService,
    S: Clone + Send + Sync + 'static,
    S::Response: axum::response::IntoResponse,
    S::Future: Send,
{
    methods.into_iter().fold(routes, |routes, (method, class, kind)| {
        let path = format!("/{}/{method}", S::NAME);
        let mut service = service.clone();
        let call = move |context: RequestContext, request: Request| {
            service.call(request.map(|body| input::limited(body, context, kind)))
        };
        routes.route(None, &path, class, Handler::new(call))
    })
}

/// A time shortly before the call's deadline, so that the response arrives before the client gives up.
fn deadline(metadata: &MetadataMap) -> Option<Instant> {
    let timeout = parse_timeout(metadata.get("grpc-timeout")?.to_str().ok()?)?;
    Instant::now().checked_add(timeout - (timeout / 5).min(Duration::from_millis(250)))
}

fn parse_timeout(text: &str) -> Option<Duration> {
    let (count, unit) = text.split_at_checked(text.len().checked_sub(1)?)?;
    let unit = match unit {
        "H" => Duration::from_secs(3600),
        "M" => Duration::from_secs(60),
        "S" => Duration::from_secs(1),
        "m" => Duration::from_millis(1),
        "u" => Duration::from_micros(1),
        "n" => Duration::from_nanos(1),
        _ => return None,
    };
    unit.checked_mul(count.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_timeout_reads_as_tonic_wrote_it_and_leaves_time_to_answer(millis in prop_oneof![0..200u64, 0..99_999_999u64]) {
            let mut request = tonic::Request::new(());
            request.set_timeout(Duration::from_millis(millis));
            let text = request.metadata().get("grpc-timeout").unwrap().to_str().unwrap();
            prop_assert_eq!(parse_timeout(text), Some(Duration::from_millis(millis)));
            let left = deadline(request.metadata()).unwrap().saturating_duration_since(Instant::now());
            prop_assert!(left <= Duration::from_millis(millis - (millis / 5).min(250)));
        }
    }
}

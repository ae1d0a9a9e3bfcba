//! Spans in the OpenTelemetry messaging conventions, exported over OTLP. With no endpoint nothing here does anything.

use std::{
    collections::HashMap,
    sync::OnceLock,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, KeyValue,
    propagation::TextMapPropagator,
    trace::{Link, Span as _, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{
    Resource,
    propagation::TraceContextPropagator,
    trace::{Sampler, SdkTracer, SdkTracerProvider},
};

use crate::{
    config,
    error::Error,
    message::{Destination, Headers, Message, MessageId, Value},
    setting::ConfigError,
};

const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(2);

static TRACING: OnceLock<(SdkTracerProvider, SdkTracer)> = OnceLock::new();

/// The trace context of a request.
#[derive(Clone)]
pub struct TraceContext(Context);

pub struct Span(Box<opentelemetry_sdk::trace::Span>);

/// Call it outside the async runtime.
pub fn init(settings: &config::Traces) -> Result<(), ConfigError> {
    let Some(endpoint) = &settings.endpoint else { return Ok(()) };
    let base = endpoint.0.trim().trim_end_matches('/').trim_end_matches("/v1/traces");
    let exporter = SpanExporter::builder().with_http().with_endpoint(format!("{base}/v1/traces")).build();
    let exporter = exporter
        .map_err(|_| ConfigError("traces.endpoint, or an OTEL_EXPORTER_OTLP_… variable, is not valid".into()))?;
    let resource = Resource::builder().with_service_name(settings.service_name.clone());
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION"))).build())
        .with_sampler(Sampler::ParentBased(Box::new(Sampler::TraceIdRatioBased(settings.sample))))
        .with_batch_exporter(exporter)
        .build();
    let tracer = provider.tracer("consign");
    let _ = TRACING.set((provider, tracer));
    Ok(())
}

pub fn shut_down() {
    if let Some((provider, _)) = TRACING.get() {
        let _ = provider.shutdown_with_timeout(SHUTDOWN_TIMEOUT);
    }
}

impl TraceContext {
    /// `None` when tracing is off.
    pub fn of<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Option<Self> {
        TRACING.get()?;
        let present = |name: &str| Some((name.to_owned(), header(name)?.to_owned()));
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(present).collect();
        Some(Self(TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier)))
    }

    fn of_message(headers: &Headers) -> Option<Self> {
        Self::of(|name| if let Value::Text(text) = headers.get(name)? { Some(text) } else { None })
    }

    fn start(
        &self,
        span: SpanBuilder,
        (verb, kind): (&'static str, &'static str),
        destination: String,
    ) -> Option<Span> {
        let mut span = span.start_with_context(&TRACING.get()?.1, &self.0);
        span.set_attributes([
            KeyValue::new("messaging.system", "rabbitmq"),
            KeyValue::new("messaging.operation.name", verb),
            KeyValue::new("messaging.operation.type", kind),
            KeyValue::new("messaging.destination.name", destination),
        ]);
        Some(Span(Box::new(span)))
    }

    /// Records the span of a pull that returned messages, with a link to each message's trace.
    pub fn received<'a>(&self, queue: &str, began: SystemTime, messages: impl ExactSizeIterator<Item = &'a Headers>) {
        let count = messages.len();
        let contexts = messages.filter_map(Self::of_message).map(|it| it.0.span().span_context().clone());
        let span = SpanBuilder::from_name(format!("receive {queue}"))
            .with_kind(SpanKind::Client)
            .with_start_time(began)
            .with_links(contexts.map(Link::with_context).collect());
        self.start(span, ("receive", "receive"), queue.into()).into_iter().for_each(|span| span.end_batch(count, None));
    }

    pub fn settling(&self, verb: &'static str, queue: &str) -> Option<Span> {
        let span = SpanBuilder::from_name(format!("{verb} {queue}")).with_kind(SpanKind::Client);
        self.start(span, (verb, "settle"), queue.into())
    }
}

impl Span {
    /// A message that has a trace context keeps it as it is. One that has none gets this span's.
    pub fn sending(message: &mut Message) -> Option<Self> {
        let parent = TraceContext::of_message(&message.properties.headers)?;
        let (name, key) = match &message.destination {
            Destination::Queue(queue) => (&**queue, ""),
            Destination::Exchange(exchange) => (&**exchange, &*message.routing_key),
        };
        let destination = if key.is_empty() { name.into() } else { format!("{name}:{key}") };
        let span = SpanBuilder::from_name(format!("send {name}")).with_kind(SpanKind::Producer);
        let Self(mut span) = parent.start(span, ("send", "send"), destination)?;
        span.set_attribute(KeyValue::new("messaging.message.body.size", message.body.len() as i64));
        if !key.is_empty() {
            span.set_attribute(KeyValue::new("messaging.rabbitmq.destination.routing_key", key.to_owned()));
        }
        if !message.properties.headers.contains_key("traceparent") {
            let mut carrier = HashMap::new();
            let own = Context::new().with_remote_span_context(span.span_context().clone());
            TraceContextPropagator::new().inject_context(&own, &mut carrier);
            let header = carrier.remove_entry("traceparent").map(|(name, it)| (name, Value::Text(it)));
            message.properties.headers.extend(header);
        }
        Some(Self(span))
    }

    pub fn end_send(mut self, id: Option<MessageId>, error: Option<&Error>) {
        self.0.set_attributes(id.map(|id| KeyValue::new("messaging.message.id", id.to_string())));
        self.end(error);
    }

    pub fn end_batch(mut self, count: usize, error: Option<&Error>) {
        self.0.set_attribute(KeyValue::new("messaging.batch.message_count", count as i64));
        self.end(error);
    }

    fn end(mut self, error: Option<&Error>) {
        if let Some(error) = error {
            self.0.set_attribute(KeyValue::new("error.type", error.code.name()));
            self.0.set_status(Status::error(error.code.name()));
        }
        self.0.end();
    }
}

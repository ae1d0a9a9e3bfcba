//! Authenticates each request, gives it an id, and applies the limits of its route's [`Class`].

use std::{convert::Infallible, sync::Arc};

use axum::{
    extract::{FromRequest, FromRequestParts, Request},
    http::{Extensions, HeaderMap, HeaderValue, StatusCode, Uri, Version, header, request::Parts},
    response::{IntoResponse, Response},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use jiff::Timestamp;

use super::{
    connection::{ActiveRequest, Connection},
    grpc,
    headers::{is_grpc, values},
    http::{self, BATCH, Input},
    peer,
    response::Admitted,
    routes::{Class, Parameters, Router},
    sqs::{self, Signature},
    upload::charge,
};
use crate::{
    access::{BrowserHeaders, Digest, digest_of},
    cluster::wire,
    config::Config,
    error::Result,
    gateway::{Gateway, RequestContext, RequestInfo},
    telemetry::traces::TraceContext,
};

const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID: usize = 128;
/// Headers up to this size are not metered, because `limits.streams` already bounds their total.
const FREE_HEADER_BYTES: usize = 8 << 10;

pub struct Admission {
    gateway: Arc<Gateway>,
    router: Router,
    /// `None` if that API is turned off.
    sqs: Option<Arc<sqs::Settings>>,
}

/// What admission leaves in a request's extensions, for its handler.
#[derive(Clone)]
pub struct Attached {
    pub context: RequestContext,
    pub active: Arc<ActiveRequest>,
    pub parameters: Parameters,
}

/// A request's handler, and how to run it.
struct Handling {
    handled: BoxFuture<'static, Response>,
    admitted: Option<Admitted>,
    needs_catalogs: bool,
    outlives_caller: bool,
}

/// Who a request says that it is from.
#[derive(Clone, Copy)]
enum Credentials {
    /// The digest of a secret, if it has one.
    Secret(Option<Digest>),
    /// It has a signature, which has yet to be checked.
    Unverified,
}

/// What admission reads of a request.
struct Head<'a> {
    headers: &'a HeaderMap,
    uri: &'a Uri,
    class: Class,
    credentials: Credentials,
}

impl Attached {
    pub fn to(extensions: &Extensions) -> &Self {
        extensions.get().expect("every request passes through admission")
    }

    fn new(admitted: &Admitted, parameters: Parameters) -> Self {
        Self { context: admitted.context.clone(), active: admitted.active.clone(), parameters }
    }
}

impl Handling {
    /// For a request that is refused, or that sees to its own admission.
    fn plain(handled: impl Future<Output = Response> + Send + 'static) -> Self {
        Self { handled: handled.boxed(), admitted: None, needs_catalogs: false, outlives_caller: false }
    }

    async fn response(&mut self) -> Response {
        let response = self.handled.as_mut().await;
        match self.admitted.take() {
            Some(admitted) => admitted.respond(response),
            None => response,
        }
    }
}

impl FromRequestParts<()> for RequestContext {
    type Rejection = Infallible;

    async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self, Infallible> {
        Ok(Attached::to(&parts.extensions).context.clone())
    }
}

fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    values(headers, name).next().map(|value| value.to_str().unwrap_or("?"))
}

fn host<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> &'a str {
    uri.authority().map(|it| it.as_str()).or(text(headers, "host")).unwrap_or_default()
}

/// The caller's request id if it is safe to log, or else a random one.
fn request_id(headers: &HeaderMap) -> String {
    let fit = |id: &&str| {
        (1..=MAX_REQUEST_ID).contains(&id.len()) && *id != "?" && id.bytes().all(|it| it.is_ascii_graphic())
    };
    text(headers, REQUEST_ID).filter(fit).map_or_else(|| format!("{:016x}", rand::random::<u64>()), String::from)
}

/// The connection counts as busy until the refused request's body has been read.
fn discard(mut request: Request, active: Arc<ActiveRequest>) {
    request.extensions_mut().insert(active);
    http::discard(request);
}

impl Admission {
    pub async fn new(gateway: Arc<Gateway>, config: &Config) -> Self {
        let router = grpc::add_routes(peer::add_routes(http::routes()), gateway.clone()).await.finish();
        Self { gateway, router, sqs: sqs::Settings::of(config).map(Arc::new) }
    }

    /// It admits the request only when it is polled. hyper calls it for a whole burst of HTTP/2 requests before it runs any.
    pub async fn handle(self: Arc<Self>, request: Request, connection: Arc<Connection>) -> Response {
        let (active, id) = (Arc::new(connection.begin()), request_id(request.headers()));
        let (echo, is_http2) = (HeaderValue::from_str(&id).ok(), request.version() == Version::HTTP_2);
        let span = tracing::debug_span!("request", id, method = %request.method(), path = request.uri().path());
        let mut handling = match self.sqs.as_ref().filter(|_| sqs::is_sqs(&request)).cloned() {
            Some(settings) => {
                let (admission, connection, echo) = (self.clone(), connection.clone(), echo.clone());
                Handling::plain(async move {
                    let served = admission.serve_sqs(settings, request, &connection, active, id).await;
                    let mut response = served.unwrap_or_else(IntoResponse::into_response);
                    response.headers_mut().extend(echo.map(|id| (sqs::REQUEST_ID, id)));
                    response
                })
            }
            None => self.route(request, &connection, active, id),
        };
        if handling.needs_catalogs {
            self.gateway.until_catalogs_are_known().await;
        }
        let mut response = match handling.outlives_caller {
            true => self.gateway.run_to_end(async move { handling.response().await }).await,
            false => handling.response().await,
        };
        if !response.status().is_success() {
            tracing::debug!(parent: &span, status = response.status().as_u16(), "a request failed");
        }
        // Behind a layer 4 load balancer, a client reaches another replica only on a new connection.
        let draining = response.status() == StatusCode::SERVICE_UNAVAILABLE && self.gateway.is_draining();
        let headers = response.headers_mut();
        headers.extend(echo.map(|id| (header::HeaderName::from_static(REQUEST_ID), id)));
        if !is_http2 && (draining || connection.should_close()) {
            headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        response
    }

    fn route(&self, mut request: Request, connection: &Connection, active: Arc<ActiveRequest>, id: String) -> Handling {
        let (headers, uri) = (request.headers(), request.uri());
        let bearer = text(headers, "authorization").and_then(|value| value.split_once(' '));
        let secret =
            bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, it)| digest_of(it.trim()));
        let (route, parameters) = self.router.find(uri.path());
        let head = Head { headers, uri, class: route.class, credentials: Credentials::Secret(secret) };
        match self.admit(&head, connection, active.clone(), id) {
            Ok(admitted) => {
                request.extensions_mut().insert(Attached::new(&admitted, parameters));
                Handling {
                    needs_catalogs: matches!(route.class, Class::Standard | Class::Interruptible),
                    outlives_caller: route.class.outlives_caller(request.method()),
                    admitted: Some(admitted),
                    handled: route.call(request),
                }
            }
            Err(error) if is_grpc(request.headers()) => Handling::plain(ready(tonic::Status::from(error).into_http())),
            Err(error) => {
                discard(request, active);
                Handling::plain(ready(error.into_response()))
            }
        }
    }

    /// A signature covers the body. So a signed request is admitted twice: with no grants until its body is read, and
    /// then as its token.
    async fn serve_sqs(
        &self,
        settings: Arc<sqs::Settings>,
        mut request: Request,
        connection: &Connection,
        active: Arc<ActiveRequest>,
        id: String,
    ) -> Result<Response, sqs::Fault> {
        let Some(action) = sqs::action(request.headers()).map(String::from) else {
            let refusal = sqs::refuse(request.headers());
            discard(request, active);
            return Ok(refusal);
        };
        let (class, signature) = (sqs::class_of(&action), Signature::of(request.headers()));
        let begin = |headers: &HeaderMap, uri: &Uri| {
            let mut signed = None;
            if self.gateway.has_tokens() {
                let signature = signature.as_ref().map_err(Clone::clone)?;
                let secrets = self.gateway.signing_secrets(&signature.access_key);
                signed = Some((signature, signature.check_head(headers, uri, &secrets, Timestamp::now())?, secrets));
            }
            let credentials = if signed.is_some() { Credentials::Unverified } else { Credentials::Secret(None) };
            let admitted =
                self.admit(&Head { headers, uri, class, credentials }, connection, active.clone(), id.clone())?;
            Ok::<_, sqs::Fault>((admitted, signed))
        };
        let (mut admitted, signed) = match begin(request.headers(), request.uri()) {
            Ok(begun) => begun,
            Err(fault) => {
                discard(request, active);
                return Err(fault);
            }
        };
        request.extensions_mut().insert(Attached::new(&admitted, Parameters::default()));
        let input = Input::<BATCH>::from_request(request, &()).await?;
        let (headers, uri) = (&input.parts.headers, &input.parts.uri);
        if let Some((signature, signed_at, secrets)) = signed {
            let secret = signature.verify(&input.parts, &input.body, signed_at, &secrets)?;
            drop(admitted);
            let credentials = Credentials::Secret(Some(digest_of(&secret.0)));
            admitted = self.admit(&Head { headers, uri, class, credentials }, connection, active, id)?;
        }
        self.gateway.until_catalogs_are_known().await;
        let outlives_caller = class.outlives_caller(&input.parts.method);
        let region = signature.ok().map(|signature| signature.region);
        let handled = async move {
            let host = host(&input.parts.headers, &input.parts.uri);
            let region = region.as_deref();
            let call = sqs::Call {
                context: &admitted.context,
                settings: &settings,
                host,
                region,
                headers: &input.parts.headers,
                body: &input.body,
            };
            let response = call.run(&action).await?;
            Ok(admitted.respond(response))
        };
        if outlives_caller { self.gateway.run_to_end(handled).await } else { handled.await }
    }

    fn admit(
        &self,
        head: &Head,
        connection: &Connection,
        active: Arc<ActiveRequest>,
        request_id: String,
    ) -> Result<Admitted> {
        let &Head { headers, uri, class, credentials } = head;
        let secret = if let Credentials::Secret(secret) = credentials { secret } else { None };
        let public = class.is_public() || (class == Class::Metrics && self.gateway.has_public_metrics());
        let browser = BrowserHeaders {
            host: host(headers, uri),
            origin: text(headers, "origin").unwrap_or_default(),
            fetch_site: text(headers, "sec-fetch-site").unwrap_or_default(),
            user_agent: text(headers, "user-agent").unwrap_or_default(),
        };
        let trace = TraceContext::of(|name| text(headers, name));
        let info = RequestInfo { secret, request_id, peer: connection.peer, trace };
        let context = match (class, credentials) {
            (_, Credentials::Unverified) => RequestContext::unverified(&self.gateway, info),
            (Class::PeerControl | Class::PeerChange | Class::PeerPublish, _) => {
                RequestContext::admit_forwarded(&self.gateway, wire::from_headers(headers), &active.binding())?
            }
            _ => RequestContext::admit(&self.gateway, info, &browser, public)?,
        };
        let (quotas, tenant) = (self.gateway.quotas(), context.tenant());
        let fields = headers.iter().map(|(name, value)| name.as_str().len() + value.len() + size_of::<HeaderValue>());
        let size = fields.sum::<usize>() + uri.path_and_query().map_or(0, |it| it.as_str().len());
        let large_headers = (size > FREE_HEADER_BYTES).then(|| {
            let mut held = quotas.memory.empty_permit(tenant);
            charge(&quotas.memory, &mut held, size).map(|()| held)
        });
        let stream = match class {
            Class::Probe => None,
            Class::GrpcProbe => Some(quotas.reserved_streams.take(tenant, 1)),
            _ => {
                connection.refusal.clone().map_or(Ok(()), Err)?;
                match quotas.memory.room(tenant).and_then(|_| quotas.streams.take(tenant, 1)) {
                    Err(_) if class.may_use_reserve() => Some(quotas.reserved_streams.take(tenant, 1)),
                    usual => Some(usual),
                }
            }
        };
        if !public && matches!(credentials, Credentials::Secret(_)) {
            connection.mark_authenticated();
        }
        Ok(Admitted { _permits: [stream.transpose()?, large_headers.transpose()?], context, active })
    }
}

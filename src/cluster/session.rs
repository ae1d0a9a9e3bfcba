//! One authenticated HTTP/2 connection to a peer.

use std::{error::Error as _, sync::Arc, time::Duration};

use axum::http::{HeaderValue, Request, StatusCode};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
    time::timeout,
};
use tokio_rustls::TlsConnector;

use super::{
    CallError,
    auth::PeerSettings,
    wire::{
        self, BINDING_LABEL, CallCredentials, Caller, ChannelBinding, HEADER, HELLO_PATH, Hello, HelloReply, Lane,
        PROTOCOL, Signature, Signed,
    },
};
use crate::error::Error;

/// Long enough for one lost SYN.
const CONNECT_WITHIN: Duration = Duration::from_millis(1500);
const HELLO_WITHIN: Duration = Duration::from_secs(3);
const PING_EVERY: Duration = Duration::from_secs(1);
const PONG_WITHIN: Duration = Duration::from_secs(4);

#[derive(Clone)]
pub struct Session {
    sender: Sender,
    binding: ChannelBinding,
    call_signature: Signature,
    own_boot: u64,
    /// The settings that it was opened with. A reload replaces them, and a new session is then opened.
    pub settings: Arc<PeerSettings>,
}

fn unreachable(cause: impl ToString) -> CallError {
    CallError::Unreachable(cause.to_string())
}

async fn with_hello_timeout<T>(reply: impl Future<Output = Result<T, CallError>>) -> Result<T, CallError> {
    timeout(HELLO_WITHIN, reply).await.unwrap_or_else(|_| Err(CallError::Unresponsive("it does not answer".into())))
}

type Sender = SendRequest<Full<Bytes>>;

async fn http2(stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static) -> Result<Sender, CallError> {
    let mut builder = Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_while_idle(true);
    builder.keep_alive_interval(PING_EVERY).keep_alive_timeout(PONG_WITHIN);
    let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(unreachable)?;
    tokio::spawn(connection);
    Ok(sender)
}

impl Session {
    pub async fn open(
        address: &str,
        settings: Arc<PeerSettings>,
        own_boot: u64,
        first: bool,
    ) -> Result<(Self, HelloReply), CallError> {
        let stream = timeout(CONNECT_WITHIN, TcpStream::connect(address)).await;
        let stream = stream.map_err(|_| unreachable("connecting timed out"))?.map_err(unreachable)?;
        let _ = stream.set_nodelay(true);
        with_hello_timeout(async {
            let (sender, binding) = match &settings.tls {
                None => (http2(stream).await?, ChannelBinding::default()),
                Some(config) => {
                    let name = ServerName::from(stream.peer_addr().map_err(unreachable)?.ip());
                    let stream = TlsConnector::from(config.clone()).connect(name, stream).await.map_err(unreachable)?;
                    let binding =
                        stream.get_ref().1.export_keying_material(ChannelBinding::default(), BINDING_LABEL, None);
                    (http2(stream).await?, binding.map_err(unreachable)?)
                }
            };
            let session = Self { sender, binding, call_signature: Signature::default(), own_boot, settings };
            let reply = session.hello(first).await?;
            let call_signature = session.settings.signing_secret().sign(&Signed::Pass(&binding, reply.boot));
            Ok((Self { call_signature, ..session }, reply))
        })
        .await
    }

    pub fn is_open(&self) -> bool {
        !self.sender.is_closed()
    }

    pub async fn hello(&self, first: bool) -> Result<HelloReply, CallError> {
        let (nonce, secret) = (rand::random(), self.settings.signing_secret());
        let hello = Hello {
            protocol: PROTOCOL,
            nonce,
            boot: self.own_boot,
            first,
            proof: secret.sign(&Signed::Hello(&self.binding, nonce)),
        };
        let request = self.post(HELLO_PATH, wire::to_header(&hello), Bytes::new());
        let answer = with_hello_timeout(async { request.await.map_err(unreachable) }).await?;
        let verified =
            |it: &HelloReply| secret.verify(&Signed::Greeting(&self.binding, nonce, &it.node, it.boot), &it.proof);
        wire::decode(&answer).filter(verified).ok_or_else(|| unreachable("it did not prove that it has cluster.secret"))
    }

    pub async fn call(&self, lane: Lane, caller: Caller, call: Bytes) -> Result<Bytes, CallError> {
        self.post(lane.path(), wire::to_header(&CallCredentials { proof: self.call_signature, caller }), call).await
    }

    /// A peer answers 200 to every call that it began to run, so an error document means that nothing was done.
    async fn post(&self, path: &str, header: HeaderValue, body: Bytes) -> Result<Bytes, CallError> {
        let request = Request::post(format!("http://peer{path}")).header(HEADER, header).body(Full::new(body));
        let lost = |error: &hyper::Error| format!("the connection was lost: {}", error.source().unwrap_or(error));
        let response = match self.sender.clone().try_send_request(request.expect("its parts are valid")).await {
            Ok(response) => response,
            Err(error) if error.message().is_some() => return Err(CallError::Unresponsive(lost(error.error()))),
            Err(error) => return Err(CallError::OutcomeUnknown(lost(error.error()))),
        };
        // The peer is not authenticated until its hello reply is verified, so that reply's size is limited.
        let (status, limit) = (response.status(), if path == HELLO_PATH { 4096 } else { usize::MAX });
        let body = http_body_util::Limited::new(response.into_body(), limit).collect().await;
        let body = body.map_err(|error| CallError::OutcomeUnknown(error.to_string()))?.to_bytes();
        match status {
            StatusCode::OK => Ok(body),
            _ => Err(match serde_json::from_slice::<Error>(&body) {
                Ok(refusal) => CallError::Unresponsive(format!("it refused: {}", refusal.detail.escape_debug())),
                Err(_) => CallError::OutcomeUnknown(format!("something answered with {status}")),
            }),
        }
    }
}

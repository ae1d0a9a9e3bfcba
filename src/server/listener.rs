//! One port for HTTP/1.1, HTTP/2 and gRPC, with or without TLS.

use std::{convert::Infallible, io, net::SocketAddr, pin::pin, sync::Arc, time::Duration};

use axum::body::Body;
use futures_util::FutureExt;
use hyper::{Request, body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto::Builder,
};
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::{Semaphore, watch},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use super::socket::Socket;
use crate::{
    api::{Admission, Connection, Health},
    cluster::{BINDING_LABEL, ChannelBinding},
    config::Limits,
    gateway::Gateway,
    quota::Tenant,
    when_woken::when_woken,
};

/// Above `limits.headers`, so that oversized headers still reach the code that can name the limit.
const MAX_HEAD_BYTES: u32 = 512 << 10;
/// A quarter of the connection's window, so that a stream that is not being read leaves room for the others.
const STREAM_WINDOW: u32 = 256 << 10;
const MAX_STREAMS: u32 = 1024;
const BACKLOG: u32 = 4096;
/// This many connections beyond the limit get an error response. Any more are closed unanswered.
pub const OVERFLOW: usize = 128;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub type Tls = Option<Arc<ServerConfig>>;

pub struct Listener {
    socket: TcpListener,
    closing: CancellationToken,
    connections: TaskTracker,
}

struct Server {
    builder: Builder<TokioExecutor>,
    admission: Arc<Admission>,
    limits: Limits,
    closing: CancellationToken,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        // TCP keepalive eventually ends a long poll or a stream whose client has vanished.
        socket.set_keepalive(true)?;
        socket.bind(address)?;
        Ok(Self { socket: socket.listen(BACKLOG)?, closing: CancellationToken::new(), connections: TaskTracker::new() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Never ends.
    pub async fn accept(&self, gateway: &Gateway, admission: Admission, tls: watch::Receiver<Tls>) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(MAX_HEAD_BYTES as usize);
        builder
            .http2()
            .max_header_list_size(MAX_HEAD_BYTES)
            .max_concurrent_streams(MAX_STREAMS)
            // A peer multiplexes many callers, and one's resets must not close the connection for the rest.
            .max_pending_accept_reset_streams(MAX_STREAMS as usize)
            .initial_stream_window_size(STREAM_WINDOW);
        let server = Arc::new(Server {
            builder,
            admission: admission.into(),
            limits: *gateway.limits(),
            closing: self.closing.clone(),
        });
        let overflow = Arc::new(Semaphore::new(OVERFLOW));
        loop {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let permit = gateway.quotas().connections.take(Tenant::WHOLE, 1);
            let Ok(extra) = permit.is_err().then(|| overflow.clone().try_acquire_owned()).transpose() else { continue };
            let connection = Connection::new(gateway, peer, permit.as_ref().err().cloned());
            let serving = server.clone().open(stream, tls.borrow().clone(), connection);
            self.connections.spawn(serving.map(move |()| drop((permit, extra))));
        }
    }

    /// Stops accepting, and waits briefly for the responses in progress.
    pub async fn close(self) {
        drop(self.socket);
        self.closing.cancel();
        self.connections.close();
        let _ = timeout(CLOSE_TIMEOUT, self.connections.wait()).await;
    }
}

impl Server {
    async fn open(self: Arc<Self>, stream: TcpStream, tls: Tls, connection: Arc<Connection>) {
        let _ = stream.set_nodelay(true);
        let Some(tls) = tls else { return self.serve(stream, connection).await };
        // Boxed, so that a connection without TLS does not pay for its state.
        let secured = async {
            match timeout(self.limits.silence, TlsAcceptor::from(tls).accept(stream)).await {
                Ok(Ok(stream)) => {
                    let binding =
                        stream.get_ref().1.export_keying_material(ChannelBinding::default(), BINDING_LABEL, None);
                    connection.channel_binding.get_or_init(|| binding.expect("the handshake is complete"));
                    self.serve(stream, connection).await;
                }
                Ok(Err(error)) => tracing::debug!(peer = %connection.peer, %error, "a TLS handshake failed"),
                Err(_) => {}
            }
        };
        Box::pin(secured).await;
    }

    async fn serve(&self, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, connection: Arc<Connection>) {
        let (admission, own) = (self.admission.clone(), connection.clone());
        let handle = move |request: Request<Incoming>| {
            admission.clone().handle(request.map(Body::new), own.clone()).map(Ok::<_, Infallible>)
        };
        let socket = TokioIo::new(Socket { stream, connection: connection.clone() });
        let mut serving = pin!(self.builder.serve_connection(socket, service_fn(handle)));
        let (Limits { silence, transfer, idle, .. }, mut shutdown_sent) = (self.limits, false);
        loop {
            let next_check = async {
                tokio::select! {
                    biased;
                    () = self.closing.cancelled(), if !shutdown_sent => Health::Idle,
                    () = sleep(silence.min(transfer).min(idle) / 4) => connection.health(&self.limits),
                }
            };
            let health =
                tokio::select! { biased; _ = &mut serving => return, health = when_woken(next_check) => health };
            match health {
                Health::Stuck(cause) => return tracing::debug!(peer = %connection.peer, cause, "closing a connection"),
                Health::Idle if shutdown_sent => return,
                Health::Fine if connection.refusal.is_none() => {}
                _ => {
                    shutdown_sent = true;
                    serving.as_mut().graceful_shutdown();
                }
            }
        }
    }
}

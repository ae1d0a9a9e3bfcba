//! The socket beneath lapin.
//!
//! lapin closes the whole connection when it cannot decode one message, and the broker then counts a delivery for every
//! message that was unacked on it. So incoming frames pass through [`frames::Rewriter`], which wraps such a message in
//! one that lapin can decode, and [`unwrap`] restores it afterwards.

mod dial;
mod frames;
mod lenient;

use std::{
    future::ready,
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use amq_protocol::tcp::AsyncTcpStream;
use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use futures_util::{AsyncRead, AsyncWrite, Stream};
use lapin::{Connection, ConnectionProperties, uri::AMQPUri};
use parking_lot::Mutex;
use tokio_util::{
    compat::{Compat, TokioAsyncReadCompatExt},
    sync::{CancellationToken, WaitForCancellationFutureOwned},
    task::AbortOnDropHandle,
};

use self::frames::Rewriter;
pub use dial::ClientTls;
pub use frames::unwrap;
pub use lenient::Escapes;

const READ_BYTES: usize = 64 << 10;

/// RabbitMQ's major, minor and patch version.
pub type Version = [u32; 3];

/// When the broker last closed a connection with `CONNECTION_FORCED`. lapin loses that cause if the socket closes first.
pub type ForcedCloseAt = Arc<Mutex<Option<Instant>>>;

/// Also returns the broker's version, which lapin discards. `severed` fails the connection.
pub async fn connect(
    uri: AMQPUri,
    properties: ConnectionProperties,
    tls: Arc<ClientTls>,
    severed: CancellationToken,
    forced_close_at: ForcedCloseAt,
) -> lapin::Result<(Connection, Option<Version>)> {
    let (tokio, version) = (Tokio::current(), Arc::new(OnceLock::new()));
    let runtime = Runtime::new(RuntimeParts::new(tokio.clone(), SocketReactor(tokio)));
    let (seen, handle) = (version.clone(), tokio::runtime::Handle::current());
    let open = async move |uri: AMQPUri, _| {
        // lapin calls this on a thread of its own.
        let stream = AbortOnDropHandle::new(handle.spawn(dial::dial(uri, tls.clone())))
            .await
            .map_err(io::Error::other)??
            .compat();
        let (rewriter, buffer) = (Rewriter::new(seen.clone(), forced_close_at.clone()), vec![0; READ_BYTES].into());
        let severed = Box::pin(severed.clone().cancelled_owned());
        Ok(AsyncTcpStream::Plain(Socket { stream, rewriter, buffer, severed }))
    };
    let connection = Connection::connector(uri, runtime, open, properties).await?;
    Ok((connection, version.get().copied()))
}

/// A TCP or TLS stream whose incoming frames are rewritten.
struct Socket {
    stream: Compat<dial::Stream>,
    rewriter: Rewriter,
    buffer: Box<[u8]>,
    severed: Pin<Box<WaitForCancellationFutureOwned>>,
}

impl AsyncRead for Socket {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut [u8]) -> Poll<io::Result<usize>> {
        let Self { stream, rewriter, buffer, severed } = &mut *self;
        while !rewriter.has_output() {
            if severed.as_mut().poll(context).is_ready() {
                let cause = "the node confirms nothing, so the gateway has left it";
                return Poll::Ready(Err(io::Error::new(io::ErrorKind::ConnectionAborted, cause)));
            }
            match ready!(Pin::new(&mut *stream).poll_read(context, buffer))? {
                0 => return Poll::Ready(Ok(0)),
                count => rewriter.feed(&buffer[..count]),
            }
        }
        Poll::Ready(Ok(rewriter.read(out)))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(context)
    }
}

/// lapin takes the type of its stream from its reactor, so this one names [`Socket`]. lapin uses only its timers.
#[derive(Clone, Debug)]
struct SocketReactor(Tokio);

impl Reactor for SocketReactor {
    type TcpStream = Socket;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn sleep(&self, time: Duration) -> Self::Sleep {
        self.0.sleep(time)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn register<H>(&self, _: H) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        Err::<Socket, _>(io::ErrorKind::Unsupported.into())
    }

    fn tcp_connect_addr(&self, _: SocketAddr) -> impl Future<Output = io::Result<Socket>> + Send + 'static {
        ready(Err(io::ErrorKind::Unsupported.into()))
    }
}

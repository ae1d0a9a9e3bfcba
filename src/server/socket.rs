//! A stream that reports the bytes that it reads to its [`Connection`].

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::api::Connection;

/// Reads stay under hyper's buffer size, because it doubles a connection's buffer whenever a read fills it.
const READ_BYTES: usize = 16 * 1024 - 1;

pub struct Socket<S> {
    pub stream: S,
    pub connection: Arc<Connection>,
}

impl<S: AsyncRead + Unpin> Socket<S> {
    // Its large stack frame would otherwise be set up for every read.
    #[inline(never)]
    fn poll_read_part(&mut self, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let mut scratch = [const { std::mem::MaybeUninit::uninit() }; READ_BYTES];
        let mut part = ReadBuf::uninit(&mut scratch);
        Pin::new(&mut self.stream).poll_read(context, &mut part).map_ok(|()| buffer.put_slice(part.filled()))
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Socket<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let start = buffer.filled().len();
        ready!(match buffer.remaining() {
            ..=READ_BYTES => Pin::new(&mut self.stream).poll_read(context, buffer),
            _ => self.poll_read_part(context, buffer),
        })?;
        Poll::Ready(self.connection.received(&buffer.filled()[start..]))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Socket<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        parts: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}

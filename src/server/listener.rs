//! One port for HTTP/1.1, HTTP/2 and gRPC.

use std::{io, net::SocketAddr, time::Duration};

use axum::Router;
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::{conn::auto::Builder, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    time::{sleep, timeout},
};

/// Far above `limits.headers`, so that oversized headers still reach the code that can name the limit.
const MAX_HEAD_BYTES: u32 = 1 << 20;
const BACKLOG: u32 = 4096;
const LAST_ANSWERS: Duration = Duration::from_secs(2);

pub struct Listener {
    socket: TcpListener,
    connections: GracefulShutdown,
}

impl Listener {
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        Ok(Self { socket: socket.listen(BACKLOG)?, connections: GracefulShutdown::new() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Never ends.
    pub async fn accept(&mut self, router: Router) {
        let mut builder = Builder::new(TokioExecutor::new());
        builder.http1().max_buf_size(MAX_HEAD_BYTES as usize);
        builder.http2().max_header_list_size(MAX_HEAD_BYTES).max_concurrent_streams(1024);
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => {
                    let _ = stream.set_nodelay(true);
                    let connection =
                        builder.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone()));
                    tokio::spawn(self.connections.watch(connection.into_owned()));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    /// Lets the answers that are on their way go out.
    pub async fn close(self) {
        drop(self.socket);
        let _ = timeout(LAST_ANSWERS, self.connections.shutdown()).await;
    }
}

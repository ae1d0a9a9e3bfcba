//! A loopback relay between a gateway and the shared broker, which can be cut, or can hold back the broker's answers.

use std::sync::{Arc, OnceLock, Weak};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::watch,
};

use super::Node;

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Open,
    Cut,
    Deaf,
    Full,
}

pub struct Proxy {
    port: u16,
    mode: watch::Sender<Mode>,
    /// Each connection has a clone.
    in_use: Weak<()>,
}

impl Proxy {
    pub async fn start() -> Self {
        let (listener, broker) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), Node::shared().port);
        let (port, (mode, watcher)) = (listener.local_addr().unwrap().port(), watch::channel(Mode::Open));
        let count = Arc::new(());
        let in_use = Arc::downgrade(&count);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(relay(client, broker, watcher.clone(), count.clone()));
            }
        });
        Self { port, mode, in_use }
    }

    pub fn connections(&self) -> usize {
        self.in_use.strong_count() - 1
    }

    /// The connections that it has go on.
    pub fn refuse_new(&self) {
        self.mode.send_replace(Mode::Full);
    }

    pub fn url(&self) -> String {
        format!("amqp://guest:guest@127.0.0.1:{}/%2f", self.port)
    }

    /// A port of ours on which nothing listens.
    pub async fn dead_url() -> String {
        static SOCKET: OnceLock<TcpSocket> = OnceLock::new();
        let socket = SOCKET.get_or_init(|| {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
            socket
        });
        format!("amqp://guest:guest@{}/%2f", socket.local_addr().unwrap())
    }

    pub fn open(&self) {
        self.mode.send_replace(Mode::Open);
    }

    pub fn cut(&self) {
        self.mode.send_replace(Mode::Cut);
    }

    /// The broker still hears the gateway, but its answers wait.
    pub fn deafen(&self) {
        self.mode.send_replace(Mode::Deaf);
    }
}

async fn relay(
    mut client: TcpStream,
    broker: u16,
    mut mode: watch::Receiver<Mode>,
    _count: Arc<()>,
) -> std::io::Result<()> {
    if matches!(*mode.borrow(), Mode::Cut | Mode::Full) {
        return Ok(());
    }
    let mut server = TcpStream::connect(("127.0.0.1", broker)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) = (client.split(), server.split());
    let mut gate = mode.clone();
    let answers = async {
        let mut buffer = vec![0; 65_536];
        loop {
            let count = from_server.read(&mut buffer).await?;
            if count == 0 || gate.wait_for(|mode| matches!(mode, Mode::Open | Mode::Full)).await.is_err() {
                return Ok(());
            }
            to_client.write_all(&buffer[..count]).await?;
        }
    };
    tokio::select! {
        result = answers => result,
        result = copy(&mut from_client, &mut to_server) => result.map(drop),
        () = async { _ = mode.wait_for(|mode| *mode == Mode::Cut).await } => Ok(()),
    }
}

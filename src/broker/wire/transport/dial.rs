//! Opens the TCP or TLS stream to a broker node. lapin's own TLS would add over thirty crates to the build.

use std::{io, sync::Arc, time::Duration};

use lapin::uri::{AMQPScheme, AMQPUri};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName},
};
use tokio::{net::TcpStream, task::spawn_blocking, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::either::Either;

pub type Stream = Either<TcpStream, Box<TlsStream<TcpStream>>>;

#[derive(Default)]
pub struct ClientTls {
    /// These are trusted besides the system's authorities.
    pub authorities: Vec<CertificateDer<'static>>,
    pub identity: Option<(Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)>,
}

impl ClientTls {
    /// It reads the system's authorities, so that each connection has the current ones.
    pub fn config(&self) -> Result<ClientConfig, rustls::Error> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        roots.add_parsable_certificates(self.authorities.iter().cloned());
        let builder =
            ClientConfig::builder_with_provider(crate::tls::provider()).with_safe_default_protocol_versions()?;
        let builder = builder.with_root_certificates(roots);
        match &self.identity {
            Some((chain, key)) => builder.with_client_auth_cert(chain.clone(), key.clone_key()),
            None => Ok(builder.with_no_client_auth()),
        }
    }
}

pub async fn dial(uri: AMQPUri, tls: Arc<ClientTls>) -> io::Result<Stream> {
    let host = uri.authority.host.trim_matches(['[', ']']);
    let limit = uri.query.connection_timeout.map_or(Duration::MAX, Duration::from_millis);
    let stream = timeout(limit, TcpStream::connect((host, uri.authority.port))).await??;
    stream.set_nodelay(true)?;
    if uri.scheme == AMQPScheme::AMQP {
        return Ok(Either::Left(stream));
    }
    let config = spawn_blocking(move || tls.config()).await?.map_err(io::Error::other)?;
    let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
    Ok(Either::Right(TlsConnector::from(Arc::new(config)).connect(name, stream).await?.into()))
}

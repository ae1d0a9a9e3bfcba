//! Mutual authentication of replicas.
//!
//! Each side signs the handshake with the cluster's secret, which is never sent. With TLS the signatures cover the
//! channel binding. That authenticates the TLS session, so certificates need no authority or host name.

use std::sync::Arc;

use ring::hmac::{HMAC_SHA256, Key};
use rustls::{
    ClientConfig, DigitallySignedStruct, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use subtle::ConstantTimeEq;

use super::wire::{Signature, Signed, encode};
use crate::{
    access::read_secrets,
    config::{self, Discovery, ListenerTls},
    journal::ClusterTags,
    setting::ConfigError,
    tls::{Pem, provider},
};

/// The cluster settings that a reload can change.
pub struct PeerSettings {
    /// The first signs, and any of them verifies, so that the secret can be rotated.
    secrets: Vec<Secret>,
    pub(super) tls: Option<Arc<ClientConfig>>,
    pub(super) discovery: Discovery,
}

pub struct Secret(Key);

impl PeerSettings {
    pub fn load(cluster: &config::Cluster, tls: Option<&ListenerTls>) -> Result<Self, ConfigError> {
        let secrets = read_secrets("[cluster]", &cluster.secret, &cluster.secret_file);
        let secrets = secrets.map_err(|cause| ConfigError(format!("cluster: {cause}")))?;
        if secrets.is_empty() {
            return Err(ConfigError("cluster: it has no secret; give secret or secret_file".into()));
        }
        Ok(Self {
            secrets: secrets.iter().map(|secret| Secret::new(secret)).collect(),
            tls: tls.map(|tls| client(cluster, tls)).transpose()?,
            discovery: cluster.discovery(tls.is_some())?,
        })
    }

    pub(super) fn signing_secret(&self) -> &Secret {
        &self.secrets[0]
    }

    pub(super) fn tags(&self) -> ClusterTags {
        let tag =
            |secret: &Secret| u64::from_be_bytes(*secret.sign(&Signed::Tag).first_chunk().expect("it has 32 bytes"));
        ClusterTags(self.secrets.iter().map(tag).collect())
    }

    pub(super) fn signer(&self, data: &Signed, proof: &Signature) -> Option<&Secret> {
        self.secrets.iter().find(|secret| secret.verify(data, proof))
    }
}

impl Secret {
    pub fn new(text: &str) -> Self {
        Self(Key::new(HMAC_SHA256, text.as_bytes()))
    }

    pub fn sign(&self, data: &Signed) -> Signature {
        *ring::hmac::sign(&self.0, &encode(data)).as_ref().first_chunk().expect("SHA-256 has 32 bytes")
    }

    pub fn verify(&self, data: &Signed, proof: &Signature) -> bool {
        self.sign(data).ct_eq(proof).into()
    }
}

fn client(cluster: &config::Cluster, tls: &ListenerTls) -> Result<Arc<ClientConfig>, ConfigError> {
    let cert = Pem::read("cluster.cert", cluster.cert.as_ref().unwrap_or(&tls.cert))?;
    let key = Pem::read("cluster.key", cluster.key.as_ref().unwrap_or(&tls.key))?;
    let verifier = Arc::new(AcceptAnyCertificate(provider().signature_verification_algorithms));
    let builder = ClientConfig::builder_with_provider(provider()).with_protocol_versions(&[&rustls::version::TLS13]);
    let builder = builder.expect("the provider has TLS 1.3").dangerous().with_custom_certificate_verifier(verifier);
    let config = builder.with_client_auth_cert(cert.certificates()?, key.private_key()?);
    let mut config = config.map_err(|error| key.fault(format_args!("it does not go with the certificate: {error}")))?;
    config.alpn_protocols = vec![b"h2".into()];
    Ok(config.into())
}

/// Accepts any certificate. The handshake authenticates the peer before any call is sent.
#[derive(Debug)]
struct AcceptAnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AcceptAnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls12_signature(message, cert, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        cert: &CertificateDer,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        verify_tls13_signature(message, cert, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

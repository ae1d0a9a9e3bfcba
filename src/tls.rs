//! Certificates and keys, read from PEM files and checked before anything uses them.

use std::{fs, path::Path, sync::Arc};

use rustls::{
    RootCertStore, ServerConfig,
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{WebPkiClientVerifier, danger::ClientCertVerifier},
};

use crate::{bom, config::ListenerTls, setting::ConfigError};

#[expect(deprecated, reason = "the other provider needs a C library that takes minutes to build")]
pub fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// Installs the provider as the default, for libraries that make their own TLS connections.
pub fn init() {
    let _ = Arc::unwrap_or_clone(provider()).install_default();
}

/// A PEM file's text, with the setting and the path to name in an error.
pub struct Pem {
    pub text: String,
    place: String,
}

impl Pem {
    pub fn read(setting: &str, path: &Path) -> Result<Self, ConfigError> {
        let place = format!("{setting}: {}", path.display());
        let text = fs::read_to_string(path).map_err(|error| ConfigError(format!("{place}: {error}")))?;
        Ok(Self { text: bom::strip(&text).into(), place })
    }

    pub fn roots(&self) -> Result<RootCertStore, ConfigError> {
        let mut roots = RootCertStore::empty();
        self.certificates()?.into_iter().try_for_each(|it| roots.add(it)).map_err(|error| self.fault(error))?;
        Ok(roots)
    }

    pub fn private_key(&self) -> Result<PrivateKeyDer<'static>, ConfigError> {
        PrivateKeyDer::from_pem_slice(self.text.as_bytes())
            .map_err(|_| self.fault("it holds no unencrypted PEM private key"))
    }

    pub fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(self.text.as_bytes()).map(Result::ok).collect();
        all.filter(|all| !all.is_empty()).ok_or_else(|| self.fault("it holds no PEM certificate"))
    }

    pub fn fault(&self, cause: impl std::fmt::Display) -> ConfigError {
        ConfigError(format!("{}: {cause}", self.place))
    }
}

fn with_identity(verifier: Arc<dyn ClientCertVerifier>, cert: &Pem, key: &Pem) -> Result<ServerConfig, ConfigError> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    let builder = builder.expect("the provider has suites for each version").with_client_cert_verifier(verifier);
    let config = builder.with_single_cert(cert.certificates()?, key.private_key()?);
    config.map_err(|error| key.fault(format_args!("it does not go with the certificate: {error}")))
}

pub fn check_identity(cert: &Pem, key: &Pem) -> Result<(), ConfigError> {
    with_identity(WebPkiClientVerifier::no_client_auth(), cert, key).map(drop)
}

pub fn server(settings: &ListenerTls) -> Result<Arc<ServerConfig>, ConfigError> {
    let verifier = match &settings.client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(path) => {
            let ca = Pem::read("tls.client_ca", path)?;
            WebPkiClientVerifier::builder_with_provider(ca.roots()?.into(), provider())
                .build()
                .map_err(|error| ca.fault(error))?
        }
    };
    let (cert, key) = (Pem::read("tls.cert", &settings.cert)?, Pem::read("tls.key", &settings.key)?);
    let mut config = with_identity(verifier, &cert, &key)?;
    config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
    Ok(config.into())
}

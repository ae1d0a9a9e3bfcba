//! TLS from clients to the gateway, and from the gateway to the broker. `openssl` makes the certificates.

use std::{fs, path::Path};

use tokio::process::Command;

use crate::support::*;

/// Writes `NAME.pem` and `NAME.key`. With no signer it is an authority.
async fn certify(dir: &Path, name: &str, signer: Option<&str>) {
    let mut arguments = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} -out {name}.pem -keyout {name}.key"
    );
    if let Some(signer) = signer {
        arguments += &format!(
            " -CA {signer}.pem -CAkey {signer}.key -addext basicConstraints=CA:FALSE -addext subjectAltName=DNS:localhost"
        );
    }
    let output = Command::new("openssl").args(arguments.split(' ')).current_dir(dir).output().await.unwrap();
    assert!(output.status.success(), "{output:?}");
}

async fn certified(setup: Setup) -> Setup {
    for (name, signer) in [
        ("ca", None),
        ("other-ca", None),
        ("server", Some("ca")),
        ("client", Some("ca")),
        ("stranger", Some("other-ca")),
    ] {
        certify(&setup.file(""), name, signer).await;
    }
    setup
}

/// The HTTP version and status; `0 000` when there was no answer.
async fn curl(gateway: &Gateway, path: &str, options: &str) -> String {
    let url = format!("https://{}{path}", gateway.address.replace("127.0.0.1", "localhost"));
    let mut command = Command::new("curl");
    command
        .args(["-s", "--noproxy", "*", "-o", "answer", "-w", "%{http_version} %{http_code}", &url])
        .args(options.split(' '));
    String::from_utf8(command.current_dir(gateway.setup.file("")).output().await.unwrap().stdout).unwrap()
}

#[tokio::test]
async fn tls_with_client_certificates_works_on_both_sides() {
    let setup = certified(Setup::on("")).await;
    let (port, dir) = (free_ports(), setup.file("").display().to_string());
    let verifying = |prefix: &str| {
        format!(
            "{prefix}.cacertfile = {dir}ca.pem\n{prefix}.certfile = {dir}server.pem\n{prefix}.keyfile = {dir}server.key\n\
             {prefix}.verify = verify_peer\n{prefix}.fail_if_no_peer_cert = true\n"
        )
    };
    let management_port = port + 1;
    let listeners = format!(
        "listeners.ssl.default = 127.0.0.1:{port}\nmanagement.ssl.ip = 127.0.0.1\nmanagement.ssl.port = {management_port}\n"
    );
    let config = [listeners, verifying("ssl_options"), verifying("management.ssl")].concat();
    let node = Node::with_plugins(&config, "rabbitmq_management");
    let url = format!("amqps://guest:guest@localhost:{port}/%2f");
    let toml = "queues = [{ name = 'q' }]\ntls = { cert = 'server.pem', key = 'server.key', client_ca = 'ca.pem' }";
    let with = |tls: &str, url: &str| {
        setup.clone().toml(toml).set("brokers.default.urls", url).set("brokers.default.tls", tls)
    };
    let right = "{ ca = 'ca.pem', cert = 'client.pem', key = 'client.key' }";

    let gateway = with(right, &url).launch().await;
    let client = "--cacert ca.pem --cert client.pem --key client.key";
    assert_eq!(
        curl(&gateway, "/v1/queues/q/messages?timeout=60s", &format!("{client} --http1.1 -d hello")).await,
        "1.1 201"
    );
    assert_eq!(body(&Amqp::to(&node.url()).await.take("q", 1).await[0]), "hello");
    let request = prost::Message::encode_to_vec(&pb::GetQueueRequest { queue: "q".into(), ..Default::default() });
    fs::write(setup.file("request"), framed(&request)).unwrap();
    let grpc = format!("{client} -H content-type:application/grpc --data-binary @request");
    eventually("gRPC answers", async || {
        curl(&gateway, "/consign.v1.AdminService/GetQueue", &grpc).await == "2 200"
            && fs::read(setup.file("answer")).unwrap().windows(7).any(|bytes| bytes == b"gateway")
    })
    .await;
    for refused in ["--cacert ca.pem", "--cacert ca.pem --cert stranger.pem --key stranger.key"] {
        assert!(curl(&gateway, "/healthz", refused).await.ends_with(" 000"));
    }
    assert!(gateway.attempt("GET", "/healthz", &[], "".into()).await.is_none());

    assert!(with(right, &url).run(&["check"]).await.ok().contains("accepts the login, RabbitMQ"));
    let managed =
        with(right, &url).set("brokers.default.management_url", &format!("https://localhost:{management_port}"));
    assert!(managed.run(&["check"]).await.ok().contains("no policy or limit does harm"));
    for (tls, url, cause) in [
        ("{ ca = 'ca.pem' }", url.clone(), "no connection"),
        ("{ ca = 'other-ca.pem', cert = 'client.pem', key = 'client.key' }", url.clone(), "UnknownIssuer"),
        (right, url.replace("localhost", "127.0.0.1"), "not valid for name"),
        (right, node.url(), "must start with amqps://"),
        ("{ cert = 'client.pem', key = 'server.key' }", url.clone(), "does not go with the certificate"),
        ("{ ca = 'ca.key' }", url.clone(), "no PEM certificate"),
    ] {
        with(tls, &url).run(&["check"]).await.fails(cause);
    }

    // A link that its certificate keeps down comes up when that is replaced.
    drop(gateway);
    let copy = |from: &str| {
        ["pem", "key"]
            .map(|kind| fs::copy(setup.file(&format!("{from}.{kind}")), setup.file(&format!("own.{kind}"))).unwrap())
    };
    copy("stranger");
    let gateway = with("{ ca = 'ca.pem', cert = 'own.pem', key = 'own.key' }", &url).launch().await;
    gateway.logged("the link is down").await;
    copy("client");
    gateway.reload(toml);
    eventually("the link is up", async || curl(&gateway, "/readyz?broker=default", client).await == "2 200").await;
}

#[tokio::test]
async fn a_reload_replaces_the_certificate_unless_it_is_bad() {
    let toml = |cert: &str, key: &str| format!("tls = {{ cert = '{cert}.pem', key = '{key}.key' }}");
    let gateway = certified(Setup::on(&Proxy::dead_url().await)).await.toml(&toml("server", "server")).launch().await;
    gateway.reload(&toml("stranger", "server"));
    gateway.logged("does not go with the certificate").await;
    assert_eq!(curl(&gateway, "/healthz", "--cacert ca.pem").await, "2 200");
    gateway.reload(&toml("stranger", "stranger"));
    gateway.logged("are reloaded").await;
    assert_eq!(curl(&gateway, "/healthz", "--cacert other-ca.pem").await, "2 200");
}

#[tokio::test]
async fn replicas_use_tls_and_notice_a_relay_that_ends_it() {
    let (files, queue) = (certified(Setup::new()).await, unique("tls"));
    let file = |name: &str| files.file(name).display().to_string();
    let setup = Setup::new().toml(&format!("[[queues]]\nname = '{queue}'"));
    let setup = setup.set("tls.cert", &file("server.pem")).set("tls.key", &file("server.key"));
    let [a, b, c] = replica_setups(setup.clone().set("tls.client_ca", &file("ca.pem")));
    let c = c.set("cluster.cert", &file("stranger.pem")).set("cluster.key", &file("stranger.key"));
    let (a, b, c) = (a.launch().await, b.launch().await, c.launch().await);
    let client = format!("--cacert {} --cert {} --key {}", file("ca.pem"), file("client.pem"), file("client.key"));
    let ask = async |gateway: &Gateway, path: &str, options: &str| -> Value {
        curl(gateway, path, format!("{client} {options}").trim()).await;
        serde_json::from_slice(&fs::read(gateway.setup.file("answer")).unwrap()).unwrap()
    };
    let (path, keyed) = (
        format!("/v1/queues/{queue}/messages?timeout=60s"),
        format!("-d x -H Idempotency-Key:{}", homed_at("abc", "")),
    );
    let first = ask(&b, &path, &keyed).await;
    assert_eq!(ask(&a, &path, &keyed).await, json!({"id": first["id"], "state": "confirmed", "duplicate": true}));
    let refused = ask(&c, "/v1/status", "").await;
    assert!(refused["peers"].as_array().unwrap().iter().all(|peer| peer["state"] == "unreachable"), "{refused}");

    // The relay has the real certificate, and behind it is a replica with the right secret.
    use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
    let [inner, outer, _] = replica_setups(Setup::new());
    let (inner, listener) = (inner.launch().await, tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    let outer = outer.set("tls.cert", &file("server.pem")).set("tls.key", &file("server.key"));
    let outer = outer.set("cluster.peers", &listener.local_addr().unwrap().to_string());
    let (cert, key) =
        (CertificateDer::from_pem_file(file("server.pem")), PrivateKeyDer::from_pem_file(file("server.key")));
    #[expect(deprecated, reason = "ring is the provider that the gateway is built with")]
    let provider = rustls::crypto::ring::default_provider();
    let config = rustls::ServerConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions();
    let config = config.unwrap().with_no_client_auth().with_single_cert(vec![cert.unwrap()], key.unwrap());
    let (acceptor, address) =
        (tokio_rustls::TlsAcceptor::from(std::sync::Arc::new(config.unwrap())), inner.address.clone());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let (mut outside, mut inside) =
                (acceptor.accept(stream).await.unwrap(), tokio::net::TcpStream::connect(&address).await.unwrap());
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut outside, &mut inside).await });
        }
    });
    outer.launch().await.logged("same cluster.secret").await;
}

#[tokio::test]
async fn a_push_verifies_its_endpoint_and_shows_a_client_certificate() {
    let tls = "queues = [{ name = 'in' }]\ntls = { cert = 'server.pem', key = 'server.key', client_ca = 'ca.pem' }";
    let receiver = certified(Setup::isolated().await).await.toml(tls).launch().await;
    let (dir, address) =
        (receiver.setup.file("").display().to_string(), receiver.address.replace("127.0.0.1", "localhost"));
    let config = |ca: &str, client: &str| {
        format!(
            "queues = [{{ name = 'q', max_deliveries = 1, push = {{ endpoint = 'e', path = 'in/messages' }} }}]\n\
             [[endpoints]]\nname = 'e'\nurl = 'https://{address}/v1/queues'\nsecrets = 'whsec_{}'\n\
             tls = {{ ca = '{dir}{ca}.pem', cert = '{dir}{client}.pem', key = '{dir}{client}.key' }}",
            "A".repeat(32)
        )
    };
    let gateway = Setup::isolated().await.toml(&config("other-ca", "client")).start().await;
    let last_answer_has = async |words: &str| {
        let status = async || gateway.get("/v1/queues/q").await.expect(200)["push_status"]["last_answer"].to_string();
        eventually(words, async || status().await.contains(words)).await;
    };
    gateway.publish("q", "hello").await;
    last_answer_has("UnknownIssuer").await;
    gateway.reload(&config("ca", "stranger"));
    last_answer_has("no answer").await;
    gateway.reload(&config("ca", "client"));
    last_answer_has("HTTP 201").await;
    gateway.reaches("q", [0, 0, 0]).await;
    assert_eq!(body(&Amqp::to(&receiver.setup.url()).await.take("in", 1).await[0]), "hello");
}

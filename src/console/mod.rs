//! The web console. These files hold no data: the page gets that from the public API, with the operator's token.

use std::sync::LazyLock;

use axum::{
    http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS},
    response::{IntoResponse, Redirect, Response},
};

use crate::topology::QueuePolicy;

/// With trusted types required and no policy allowed, the browser refuses to turn any string into markup or script.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; \
                      base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
                      require-trusted-types-for 'script'; trusted-types 'none'";

const PAGE: &str = include_str!("assets/index.html");
/// Every address in the page is relative to this one, so a proxy can put a prefix before them all.
const HOME: &str = "/console";
const HOME_AS_FOLDER: &str = "/console/";

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

/// The module from which the form of a queue's policy is built.
static POLICY_FIELDS: LazyLock<String> =
    LazyLock::new(|| format!("export const POLICY_FIELDS = {};\n", serde_json::json!(QueuePolicy::fields())));

macro_rules! assets {
    ($($kind:tt: [$($name:literal),+ $(,)?]),+ $(,)?) => {
        &[$($((concat!("/console/", $name), $kind, include_str!(concat!("assets/", $name)))),+),+]
    };
}

/// Each one's path, content type and text.
const ASSETS: &[(&str, &str, &str)] = assets! {
    "image/svg+xml": ["icon.svg"],
    "text/css; charset=utf-8": ["style.css"],
    JAVASCRIPT: [
        "access.js", "actions.js", "api.js", "content.js", "dead.js", "dom.js", "fields.js", "find.js", "format.js",
        "groups.js", "health.js", "history.js", "journal.js", "letters.js", "listing.js", "main.js", "memory.js",
        "message.js", "metrics.js", "monitor.js", "new-queue.js", "overview.js", "plot.js", "queue.js",
        "queue-fields.js", "queues.js", "region.js", "results.js", "retry.js", "scheduled.js", "schedules.js", "search.js",
        "send.js", "sign-in.js", "states.js", "widgets.js",
    ],
};

/// What a path of the console answers.
#[derive(Clone, Copy)]
pub enum Page {
    File { kind: &'static str, text: &'static str },
    Redirect(&'static str),
}

pub fn pages() -> impl Iterator<Item = (&'static str, Page)> {
    let made =
        [(HOME, "text/html; charset=utf-8", PAGE), ("/console/policy-fields.js", JAVASCRIPT, POLICY_FIELDS.as_str())];
    let files =
        made.into_iter().chain(ASSETS.iter().copied()).map(|(path, kind, text)| (path, Page::File { kind, text }));
    files.chain([(HOME_AS_FOLDER, Page::Redirect("../console"))])
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        match self {
            Self::File { kind, text } => file(kind, text),
            Self::Redirect(to) => Redirect::temporary(to).into_response(),
        }
    }
}

fn file(kind: &'static str, text: &'static str) -> Response {
    let headers = [
        (CONTENT_TYPE, kind),
        (CONTENT_SECURITY_POLICY, POLICY),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (REFERRER_POLICY, "same-origin"),
        (CACHE_CONTROL, "no-cache"),
    ];
    (headers, text).into_response()
}

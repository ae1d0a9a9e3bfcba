//! The route table. A route cannot be added without its [`Class`].
//!
//! Admission needs a request's class before its handler runs. With axum's router behind this table, each path would be
//! matched twice, and each request boxed twice more.

use std::{collections::BTreeMap, ops::Range};

use axum::{
    body::Body,
    extract::Request,
    http::{
        HeaderValue, Method,
        header::{ALLOW, CONTENT_LENGTH},
    },
    response::{IntoResponse, Response},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, ready},
};
use hyper::body::Body as _;

use super::http::{no_route, wrong_method};

/// The most parameters that one path has.
const MAX_PARAMETERS: usize = 2;

/// How admission treats the requests for a path: who may send them, and which limit they count against.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Needs a token, and counts against `limits.streams`. Unknown paths have this class too. Unless its method is
    /// GET, the request runs to its end even if its caller hangs up, so that no change is left half made.
    Standard,
    /// Like `Standard`, but it ends when its caller hangs up. It must only read, or be safe to drop at any point.
    Interruptible,
    /// May also use the reserved streams, because settling leases is what relieves an overloaded gateway.
    Settling,
    /// May also use the reserved streams, so that an operator can diagnose an overload.
    Monitoring,
    /// Like `Monitoring`, but needs no token if `public_metrics` is set.
    Metrics,
    /// Needs no token.
    Public,
    /// Needs no token and counts against no limit, so that a busy gateway is not restarted as if it were dead.
    Probe,
    /// Needs no token, and counts against the reserved streams only.
    GrpcProbe,
    /// A publish or a pull that another replica forwards. The cluster's secret authenticates it.
    PeerPublish,
    /// A forwarded change. Like `PeerControl`, but it runs to its end as a `Standard` request does.
    PeerChange,
    /// Any other call that a replica forwards. It may also use the reserved streams.
    PeerControl,
}

impl Class {
    pub fn is_public(self) -> bool {
        matches!(self, Self::Public | Self::Probe | Self::GrpcProbe)
    }

    pub fn may_use_reserve(self) -> bool {
        matches!(self, Self::Settling | Self::Monitoring | Self::Metrics | Self::PeerChange | Self::PeerControl)
    }

    pub fn outlives_caller(self, method: &Method) -> bool {
        matches!(self, Self::Standard | Self::PeerChange) && !method.is_safe()
    }
}

/// Any of axum's handlers.
pub struct Handler(Box<dyn Fn(Request) -> BoxFuture<'static, Response> + Send + Sync>);

/// What serves one path.
pub struct Route {
    pub class: Class,
    /// Each with its method, or with `None` for every method.
    handlers: Vec<(Option<Method>, Handler)>,
}

/// Where the values of a route's parameters are in a request's path.
#[derive(Clone, Default)]
pub struct Parameters([Range<usize>; MAX_PARAMETERS]);

/// The routes by their paths, while they are being added.
#[derive(Default)]
pub struct Routes(BTreeMap<String, Route>);

pub struct Router {
    known: matchit::Router<Route>,
    unknown: Route,
}

impl Handler {
    pub fn new<T, H>(handler: H) -> Self
    where
        H: axum::handler::Handler<T, (), Future = BoxFuture<'static, Response>>,
    {
        Self(Box::new(move |request| handler.clone().call(request, ())))
    }
}

impl Routes {
    /// Without a `method`, the handler takes them all.
    pub fn route(mut self, method: Option<Method>, path: &str, class: Class, handler: Handler) -> Self {
        assert!(path.matches('{').count() <= MAX_PARAMETERS, "{path} has too many parameters");
        let route = self.0.entry(path.into()).or_insert(Route { class, handlers: Vec::new() });
        assert_eq!(route.class, class, "the methods of {path} must have one class");
        assert!(route.handlers.iter().all(|(own, _)| *own != method), "{path} has a method twice");
        route.handlers.push((method, handler));
        self
    }

    pub fn finish(self) -> Router {
        let mut known = matchit::Router::new();
        for (path, route) in self.0 {
            known.insert(path, route).expect("no two paths conflict");
        }
        Router { known, unknown: Route { class: Class::Standard, handlers: vec![(None, Handler::new(no_route))] } }
    }
}

impl Router {
    pub fn find(&self, path: &str) -> (&Route, Parameters) {
        let mut parameters = Parameters::default();
        let Ok(found) = self.known.at(path) else { return (&self.unknown, parameters) };
        for (range, (_, value)) in parameters.0.iter_mut().zip(found.params.iter()) {
            let start = value.as_ptr().addr() - path.as_ptr().addr();
            *range = start..start + value.len();
        }
        (found.value, parameters)
    }
}

impl Route {
    pub fn call(&self, request: Request) -> BoxFuture<'static, Response> {
        let is_head = request.method() == Method::HEAD;
        let method = if is_head { &Method::GET } else { request.method() };
        let response = match self.handlers.iter().find(|(own, _)| own.as_ref().is_none_or(|own| own == method)) {
            Some((_, Handler(handler))) => handler(request),
            None => ready(([(ALLOW, self.methods())], wrong_method(request)).into_response()).boxed(),
        };
        if is_head { response.map(without_body).boxed() } else { response }
    }

    fn methods(&self) -> String {
        let methods = self.handlers.iter().filter_map(|(method, _)| method.as_ref());
        methods
            .map(|method| if method == Method::GET { "GET,HEAD" } else { method.as_str() })
            .collect::<Vec<_>>()
            .join(",")
    }
}

fn without_body(response: Response) -> Response {
    let (mut parts, body) = response.into_parts();
    parts.headers.extend(body.size_hint().exact().map(|length| (CONTENT_LENGTH, HeaderValue::from(length))));
    Response::from_parts(parts, Body::empty())
}

impl Parameters {
    /// The value with this index, still with its % escapes. `path` must be the one that was matched.
    pub fn get<'a>(&self, index: usize, path: &'a str) -> &'a str {
        &path[self.0[index].clone()]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn add(routes: Routes, method: Method, path: &str, class: Class) -> Routes {
        routes.route(Some(method), path, class, Handler::new(async || "body"))
    }

    #[test]
    fn a_path_has_the_class_of_the_route_that_serves_it() {
        let routes = add(Routes::default(), Method::GET, "/queues/{queue}/ack", Class::Settling);
        let routes = add(routes, Method::GET, "/service/{*method}", Class::Public);
        let router = add(routes, Method::GET, "/service/Check", Class::GrpcProbe).finish();
        let class = |path| router.find(path).0.class;
        assert_eq!(class("/queues/a%2Fb/ack"), Class::Settling);
        assert_eq!(class("/service/Check"), Class::GrpcProbe);
        assert_eq!(class("/service/Checks"), Class::Public);
        assert_eq!(class("/queues/a/b/ack"), Class::Standard);
    }

    #[test]
    #[should_panic(expected = "must have one class")]
    fn a_path_cannot_have_two_classes() {
        let routes = add(Routes::default(), Method::GET, "/a/{name}", Class::Public);
        add(routes, Method::PUT, "/a/{name}", Class::Standard);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn parameters_are_found_whatever_they_hold(values in ["[a%é{}.]{1,6}", "[a%é{}.]{1,6}"]) {
            let router = add(Routes::default(), Method::GET, "/a/{one}/a/{other}/a", Class::Public).finish();
            let path = format!("/a/{}/a/{}/a", values[0], values[1]);
            let (_, parameters) = router.find(&path);
            prop_assert_eq!([0, 1].map(|index| parameters.get(index, &path).to_owned()), values);
        }
    }
}

//! The route table. A route cannot be added without its [`Class`].

use axum::{Router, http::Method, routing::MethodRouter};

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

#[derive(Default)]
pub struct Routes {
    router: Router,
    classes: Classes,
}

#[derive(Default)]
pub struct Classes(matchit::Router<Class>);

impl Classes {
    pub fn of(&self, path: &str) -> Class {
        self.0.at(path).map_or(Class::Standard, |found| *found.value)
    }
}

impl Routes {
    pub fn route(self, path: &str, class: Class, handler: MethodRouter) -> Self {
        self.add(path, class, |router| router.route(path, handler))
    }

    /// Declares the class of `path`, which `register` adds to the router.
    pub fn add(mut self, path: &str, class: Class, register: impl FnOnce(Router) -> Router) -> Self {
        // A path with several methods is added several times, and only the first insert succeeds.
        let _ = self.classes.0.insert(path, class);
        assert_eq!(self.classes.of(path), class, "the methods of {path} must have one class");
        Self { router: register(self.router), ..self }
    }

    /// Sets the handler of a wrong method for the routes added so far.
    pub fn on_wrong_method<T: 'static>(self, handler: impl axum::handler::Handler<T, ()>) -> Self {
        Self { router: self.router.method_not_allowed_fallback(handler), ..self }
    }

    pub fn finish(self) -> (Router, Classes) {
        (self.router, self.classes)
    }
}

#[cfg(test)]
mod tests {
    use axum::routing::{get, put};

    use super::*;

    #[test]
    fn a_path_has_the_class_of_the_route_that_serves_it() {
        let routes = Routes::default()
            .route("/queues/{queue}/ack", Class::Settling, get(()))
            .route("/service/{*method}", Class::Public, get(()))
            .route("/service/Check", Class::GrpcProbe, get(()));
        let (_, classes) = routes.finish();
        assert_eq!(classes.of("/queues/a%2Fb/ack"), Class::Settling);
        assert_eq!(classes.of("/service/Check"), Class::GrpcProbe);
        assert_eq!(classes.of("/service/Checks"), Class::Public);
        assert_eq!(classes.of("/queues/a/b/ack"), Class::Standard);
    }

    #[test]
    #[should_panic(expected = "must have one class")]
    fn a_path_cannot_have_two_classes() {
        Routes::default().route("/a/{name}", Class::Public, get(())).route("/a/{name}", Class::Standard, put(()));
    }
}

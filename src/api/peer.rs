//! The routes on which other replicas call. They are no part of the public API.

use axum::{
    Extension,
    http::{HeaderMap, Method},
};

use super::{
    admission::Attached,
    http::{EXPANDED, Input},
    routes::{Class, Handler, Routes},
};
use crate::{
    cluster::wire::{self, HELLO_PATH, Lane},
    error::Result,
    gateway::RequestContext,
};

pub fn add_routes(routes: Routes) -> Routes {
    let lanes = [
        (Lane::Control, Class::PeerControl),
        (Lane::Change, Class::PeerChange),
        (Lane::Publish, Class::PeerPublish),
        (Lane::Pull, Class::PeerPublish),
    ];
    let routes = routes.route(Some(Method::POST), HELLO_PATH, Class::Probe, Handler::new(hello));
    lanes
        .into_iter()
        .fold(routes, |routes, (lane, class)| routes.route(Some(Method::POST), lane.path(), class, Handler::new(call)))
}

async fn hello(
    Extension(Attached { context, active, .. }): Extension<Attached>,
    headers: HeaderMap,
) -> Result<Vec<u8>> {
    context.answer_hello(wire::from_headers(&headers), &active.binding()).await.map(|reply| wire::encode(&reply))
}

async fn call(context: RequestContext, input: Input<EXPANDED>) -> Result<Vec<u8>> {
    context.handle_peer_call(&input.body).await
}

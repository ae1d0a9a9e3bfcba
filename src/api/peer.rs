//! The routes on which other replicas call. They are no part of the public API.

use std::sync::Arc;

use axum::{Extension, http::HeaderMap, routing::post};

use super::{
    connection::ActiveRequest,
    http::{EXPANDED, Input},
    routes::{Class, Routes},
};
use crate::{
    cluster::wire::{self, HELLO_PATH, Lane},
    error::Result,
    gateway::RequestContext,
};

pub fn add_routes(routes: Routes) -> Routes {
    routes
        .route(HELLO_PATH, Class::Probe, post(hello))
        .route(Lane::Control.path(), Class::PeerControl, post(call))
        .route(Lane::Change.path(), Class::PeerChange, post(call))
        .route(Lane::Publish.path(), Class::PeerPublish, post(call))
        .route(Lane::Pull.path(), Class::PeerPublish, post(call))
}

async fn hello(context: RequestContext, active: Extension<Arc<ActiveRequest>>, headers: HeaderMap) -> Result<Vec<u8>> {
    context.answer_hello(wire::from_headers(&headers), &active.binding()).await.map(|reply| wire::encode(&reply))
}

async fn call(context: RequestContext, input: Input<EXPANDED>) -> Result<Vec<u8>> {
    context.handle_peer_call(&input.body).await
}

//! A route with its description. The router and the OpenAPI document are both built from these, and the schemas come
//! from the handler's signature, so the document cannot drift from the code.

use axum::{http::Method, response::Response};
use futures_util::future::BoxFuture;
use schemars::{JsonSchema, Schema, SchemaGenerator};

use super::{
    NoFields,
    input::{Input, MESSAGE, Query},
    output::{JSON, Reply},
};
use crate::{
    api::{
        model::outcome::Problem,
        routes::{Class, Handler},
    },
    error::{Code, Result},
    gateway::RequestContext,
};

/// The errors that any route that needs a token can return.
const ADMISSION_ERRORS: &[Code] = &[
    Code::InvalidRequest,
    Code::Unauthenticated,
    Code::Forbidden,
    Code::RequestTimeout,
    Code::TooLarge,
    Code::RateLimited,
    Code::Overloaded,
    Code::ShuttingDown,
];

pub type MakeSchema = fn(&mut SchemaGenerator) -> Schema;

pub struct Operation {
    pub method: Method,
    pub path: &'static str,
    pub handler: Handler,
    pub id: &'static str,
    pub summary: &'static str,
    pub description: &'static str,
    pub class: Class,
    pub query: MakeSchema,
    pub headers: &'static [Header],
    pub body: Body,
    pub successes: Vec<(u16, &'static str)>,
    pub media_type: &'static str,
    /// The headers of a success, apart from those that any answer has.
    pub answer_headers: &'static [Header],
    /// The query parameters of its input type that it refuses.
    pub refused_parameters: &'static [&'static str],
    pub answer: MakeSchema,
    pub errors: Vec<Code>,
    pub problem: MakeSchema,
}

pub struct Header {
    pub name: &'static str,
    pub description: &'static str,
    pub example: &'static str,
}

pub enum Body {
    None,
    Bytes,
    Json { schema: MakeSchema, required: bool },
}

/// Describes the query and the body that a handler's second argument reads.
pub trait DescribeInput {
    type Query: JsonSchema;

    fn body() -> Body {
        Body::None
    }
}

impl DescribeInput for () {
    type Query = NoFields;
}

impl<Q: JsonSchema> DescribeInput for Query<Q> {
    type Query = Q;
}

impl<const KIND: u8, Q: JsonSchema, B: JsonSchema> DescribeInput for Input<KIND, Q, B> {
    type Query = Q;

    fn body() -> Body {
        if KIND == MESSAGE {
            return Body::Bytes;
        }
        let fields = B::json_schema(&mut SchemaGenerator::default());
        match fields.get("properties") {
            None => Body::None,
            Some(_) => {
                Body::Json { schema: SchemaGenerator::subschema_for::<B>, required: fields.get("required").is_some() }
            }
        }
    }
}

impl Operation {
    /// `route` is a method and a path, as in `GET /v1/queues/{queue}`. Generated clients name a method after `id`.
    pub fn new<H, Extractors, I, F, T, More>(route: &'static str, id: &'static str, handler: H) -> Self
    where
        H: axum::handler::Handler<Extractors, (), Future = BoxFuture<'static, Response>> + Fn(RequestContext, I) -> F,
        Extractors: 'static,
        I: DescribeInput,
        F: Future<Output = Result<Reply<T, More>>>,
        T: JsonSchema,
        More: JsonSchema,
    {
        let (method, path) = route.split_once(' ').expect("a route has a method and a path");
        let method: Method = method.parse().expect("a route starts with a method");
        Self {
            handler: Handler::new(handler),
            method,
            path,
            id,
            summary: "",
            description: "",
            class: Class::Standard,
            query: I::Query::json_schema,
            headers: &[],
            body: I::body(),
            successes: Vec::new(),
            media_type: JSON,
            answer_headers: &[],
            refused_parameters: &[],
            answer: SchemaGenerator::subschema_for::<T>,
            errors: ADMISSION_ERRORS.into(),
            problem: SchemaGenerator::subschema_for::<Problem<'static, More>>,
        }
    }

    pub fn summary(self, summary: &'static str, description: &'static str) -> Self {
        Self { summary, description, ..self }
    }

    /// Sets how admission treats it. The default is [`Class::Standard`].
    pub fn class(self, class: Class) -> Self {
        Self { class, errors: if class.is_public() { vec![Code::Overloaded] } else { self.errors }, ..self }
    }

    pub fn headers(self, headers: &'static [Header]) -> Self {
        Self { headers, ..self }
    }

    pub fn body_is_optional(mut self) -> Self {
        if let Body::Json { required, .. } = &mut self.body {
            *required = false;
        }
        self
    }

    pub fn success(mut self, status: u16, meaning: &'static str) -> Self {
        self.successes.push((status, meaning));
        self
    }

    pub fn media_type(self, media_type: &'static str) -> Self {
        Self { media_type, ..self }
    }

    pub fn errors(mut self, codes: &[Code]) -> Self {
        self.errors.extend(codes);
        self
    }
}

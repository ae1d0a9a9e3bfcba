//! The fields that pick out messages. serde cannot flatten a struct and still refuse unknown fields, hence a macro.

/// Declares a query or a body with its own fields and a filter's, and a method that takes the filter out of it.
macro_rules! filtered {
    ($(#[$outer:meta])* struct $name:ident { $($(#[$inner:meta])* $field:ident: $kind:ty),* $(,)? }) => {
        #[derive(Default, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        $(#[$outer])*
        struct $name {
            $($(#[$inner])* $field: $kind,)*
            /// Only those with this AMQP message id.
            message_id: Option<String>,
            /// Only those with this correlation id.
            correlation_id: Option<String>,
            /// Only those with this idempotency key.
            idempotency_key: Option<String>,
            /// Only those in which this header has `header_value`. Give both or neither.
            header: Option<String>,
            /// The value of `header`, as text.
            header_value: Option<String>,
            /// Only those accepted, or for dead letters those that died, at this time or later.
            since: Option<crate::message::time::Rfc3339Time>,
            /// Only those accepted, or for dead letters those that died, before this time.
            until: Option<crate::message::time::Rfc3339Time>,
        }

        impl $name {
            fn filter(&self, ids: Option<Vec<String>>) -> crate::message::Filter {
                crate::message::Filter {
                    ids: ids.map(Into::into),
                    message_id: self.message_id.clone(),
                    correlation_id: self.correlation_id.clone(),
                    idempotency_key: self.idempotency_key.clone(),
                    header: self.header.clone(),
                    header_value: self.header_value.clone(),
                    since: self.since.map(|time| time.0),
                    until: self.until.map(|time| time.0),
                }
            }
        }
    };
}

pub(super) use filtered;

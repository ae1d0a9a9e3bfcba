//! The fields that pick out messages. serde cannot flatten a struct and still refuse unknown fields, hence a macro.

/// Declares a query or a body with its own fields and a filter's, and methods that put the filter in and take it
/// out. The ids are a field of its own.
macro_rules! filtered {
    ($(#[$outer:meta])* pub struct $name:ident { $($own:tt)* }) => {
        #[serde_with::skip_serializing_none]
        #[derive(Clone, Default, serde::Serialize, serde::Deserialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields)]
        $(#[$outer])*
        pub struct $name {
            $($own)*
            /// Only those with this AMQP message id.
            pub message_id: Option<String>,
            /// Only those with this correlation id.
            pub correlation_id: Option<String>,
            /// Only those with this idempotency key.
            pub idempotency_key: Option<String>,
            /// Only those in which this header has `header_value`. Give both or neither.
            pub header: Option<String>,
            /// The value of `header`, as text.
            pub header_value: Option<String>,
            /// Only those accepted, or for dead letters those that died, at this time or later.
            pub since: Option<crate::message::time::Rfc3339Time>,
            /// Only those accepted, or for dead letters those that died, before this time.
            pub until: Option<crate::message::time::Rfc3339Time>,
        }

        impl $name {
            pub fn with_filter(filter: crate::message::Filter) -> Self {
                Self {
                    message_id: filter.message_id,
                    correlation_id: filter.correlation_id,
                    idempotency_key: filter.idempotency_key,
                    header: filter.header,
                    header_value: filter.header_value,
                    since: filter.since.map(crate::message::time::Rfc3339Time),
                    until: filter.until.map(crate::message::time::Rfc3339Time),
                    ..Self::default()
                }
            }

            pub fn filter(&self, ids: Option<Vec<String>>) -> crate::message::Filter {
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

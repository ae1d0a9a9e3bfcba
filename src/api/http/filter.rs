//! The fields that pick out messages. serde cannot flatten a struct and still refuse unknown fields, hence a macro.

/// Declares a query or a body with its own fields and a filter's, and a method that takes the filter out of it.
macro_rules! filtered {
    (struct $name:ident { $($field:ident: $kind:ty),* $(,)? }) => {
        #[derive(Default, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        struct $name {
            $($field: $kind,)*
            message_id: Option<String>,
            correlation_id: Option<String>,
            idempotency_key: Option<String>,
            header: Option<String>,
            header_value: Option<String>,
            since: Option<crate::message::time::WrittenTime>,
            until: Option<crate::message::time::WrittenTime>,
        }

        impl $name {
            fn selection(&self, ids: Option<Vec<String>>) -> crate::gateway::Selection {
                crate::gateway::Selection {
                    ids,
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

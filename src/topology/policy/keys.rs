//! The keys of a queue's policy. The config file, the catalog, the JSON and gRPC APIs, the command line's options, the
//! console's form and `docs/reference.md` all follow from this table.
//!
//! A new key needs a row here, a field of its name in `QueuePolicySettings` and `QueuePolicy` of `admin.proto`, and the
//! code that obeys it. Its type must be a [`PolicyValue`](super::PolicyValue).

/// Calls the macro `$then` with its arguments in braces, and then the table.
///
/// `label` and `hint` are for the console's form. `in_defaults` says whether `[queue_defaults]` may set the key.
macro_rules! policy_keys {
    ($then:path { $($arguments:tt)* }) => {
        $then! {
            { $($arguments)* }

            /// How long a lease lasts by default.
            visibility: std::time::Duration {
                default: Duration::from_secs(30), label: "Visibility", hint: "such as 30s", in_defaults: true
            }
            /// A message is a dead letter after this many attempts.
            max_deliveries: u32 { default: 5, label: "Max deliveries", hint: "default", in_defaults: true }
            /// The growing pauses between a message's attempts.
            backoff: $crate::topology::Backoff {
                default: Backoff::CONSUMING, label: "Backoff", hint: "default", in_defaults: true
            }
            /// Who makes the dead letters: `gateway`, or `broker` through the queue's own dead-letter exchange.
            dead_letter: $crate::topology::DeadLetter {
                default: DeadLetter::Gateway, label: "Dead-lettered by", hint: "gateway, broker", in_defaults: true
            }
            /// The queue that takes its dead letters, instead of `QUEUE.dlq`. Several queues may share one.
            dead_letter_queue: Option<$crate::message::QueueName> {
                default: None, label: "Dead-letter queue", hint: "QUEUE.dlq", in_defaults: false
            }
            /// A message that is not consumed within this is overdue. `0` turns tracking off.
            track: Option<std::time::Duration> { default: None, label: "Track within", hint: "default", in_defaults: true }
            /// How often an overdue message is sent again by itself.
            max_resends: u32 { default: 0, label: "Max resends", hint: "default", in_defaults: true }
            /// On an ordered queue, the header that names a message's group, for AMQP publishers.
            group_header: Option<$crate::message::ShortText> {
                default: None, label: "Group header", hint: "if ordered", in_defaults: false
            }
            /// A message with no `ttl` is deleted after this long in the queue, and is not kept as a dead letter. A change also
            /// applies to the messages that are there. `0` turns it off.
            retention: Option<std::time::Duration> { default: None, label: "Retention", hint: "none", in_defaults: false }
            /// The `delay` of a message that is published to the queue without one. On an ordered queue it applies to every
            /// message that was published through the gateway, and is at most 15 minutes. `0` turns it off.
            delay: Option<std::time::Duration> { default: None, label: "Delay", hint: "none", in_defaults: false }
            /// The most deliveries a second, through all replicas together. It may be a fraction.
            max_rate: Option<f64> { default: None, label: "Max rate", hint: "no limit", in_defaults: false }
            /// The most leases that are open at once, through all replicas together.
            max_in_flight: Option<u32> { default: None, label: "Max in flight", hint: "no limit", in_defaults: false }
            /// The gateway posts the queue's messages to this endpoint of its config.
            push: Option<std::sync::Arc<$crate::topology::Push>> { default: None, label: "Push", hint: "none", in_defaults: false }
        }
    };
}
pub(crate) use policy_keys;

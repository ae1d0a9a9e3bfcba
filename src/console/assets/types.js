// The API's answers, as far as the console reads them. Only the type checker loads this file.

/**
 * @typedef {object} Status
 * @property {string} version
 * @property {string} started_at
 * @property {string | null} node
 * @property {Peer[]} peers
 * @property {boolean} draining
 * @property {boolean} drained
 * @property {number} connections
 * @property {number} leases
 * @property {Journal} journal
 * @property {Broker[]} brokers
 * @property {Alert[]} alerts
 */

/** @typedef {{node: string | null, address: string, state: string, problem: string | null, version: string | null}} Peer */
/** @typedef {{alert: string, subject: string, detail: string}} Alert */

/**
 * @typedef {object} Journal
 * @property {number} bytes
 * @property {number} max_bytes
 * @property {number} spare_bytes
 * @property {number} max_spare_bytes
 * @property {number} free_bytes
 * @property {number} min_free_bytes
 * @property {number} keys
 * @property {number} max_keys
 * @property {string | null} oldest_pending_at
 */

/**
 * @typedef {object} Broker
 * @property {string} name
 * @property {Record<string, string>} links
 * @property {boolean} alarm
 * @property {string | null} problem
 * @property {number} pending
 * @property {number} parked
 * @property {number} tracked
 * @property {number} overdue
 */

/**
 * @typedef {object} PushStatus
 * @property {string} state
 * @property {string} [problem]
 * @property {string} [problem_since]
 * @property {string} [paused_until]
 * @property {string} [replica]
 * @property {number} in_flight
 * @property {number} concurrency
 * @property {{at: string, detail: string}} [last_answer]
 */

/**
 * @typedef {object} Schedule
 * @property {string} [id] The console gives it one, to keep its details open.
 * @property {string} name
 * @property {string} cron
 * @property {string} timezone
 * @property {{queue?: string, exchange?: string, routing_key?: string}} message
 * @property {boolean} configured
 * @property {string} [token]
 * @property {string} state
 * @property {string} [problem]
 * @property {boolean} paused
 * @property {string} [paused_by]
 * @property {string[]} next
 * @property {{time: string, id?: string, state: string, error?: string}} [last]
 */

/**
 * @typedef {object} Queue
 * @property {string} name
 * @property {boolean} exists
 * @property {number} ready
 * @property {number} leased
 * @property {number} retrying
 * @property {number} scheduled
 * @property {number} dead
 * @property {number} consumers
 * @property {boolean} [uncounted]
 * @property {boolean} [incomplete]
 * @property {boolean} [dead_shared]
 * @property {number | null} oldest_age_seconds
 * @property {boolean} paused
 * @property {PushStatus} [push_status]
 * @property {string} [paused_by]
 * @property {string} [paused_at]
 * @property {boolean} configured
 * @property {string[]} configured_keys
 * @property {boolean} cataloged
 * @property {string} [type]
 * @property {number} [max_length]
 * @property {string} [message_ttl]
 * @property {Record<string, unknown>} [arguments]
 * @property {{visibility: string, max_deliveries: number, push: {endpoint: string, path: string} | null, track: string | null}} policy
 * @property {Record<string, string>} tags
 * @property {Record<string, string>} [sqs]
 * @property {{exchange: string, routing_key: string, arguments: Record<string, unknown>}[]} [bindings]
 * @property {boolean} [ordered]
 * @property {GroupWindow} [window]
 */

/**
 * @typedef {object} GroupWindow
 * @property {string} [owner]
 * @property {number} messages
 * @property {number} max_messages
 * @property {number} bytes
 * @property {number} max_bytes
 * @property {number} groups
 * @property {number} groups_in_flight
 * @property {number} groups_blocked
 * @property {number} overflow
 * @property {string} [failing_since]
 * @property {BusyGroup[]} busy_groups
 */

/** @typedef {{group?: string, state: string, id?: string, attempt: number, reason?: string, retry_at?: string, failing_since?: string, messages: number}} BusyGroup */

/** @typedef {{queues: Queue[], next?: string, total: number, note: string}} QueuePage */

/**
 * @typedef {object} Content
 * @property {string} [id]
 * @property {string} [body]
 * @property {string} [body_encoding]
 * @property {Record<string, unknown>} [headers]
 * @property {string} [content_type]
 * @property {string} [content_encoding]
 * @property {string} [message_id]
 * @property {string} [correlation_id]
 * @property {string} [idempotency_key]
 * @property {string} [group]
 * @property {string} [reply_to]
 * @property {string} [type]
 * @property {number} [priority]
 * @property {string} [queue]
 * @property {string} [exchange]
 * @property {string} [routing_key]
 */

/**
 * @typedef {object} Progress
 * @property {string} id
 * @property {string} state
 * @property {string} broker
 * @property {number} attempts
 * @property {number} resends
 * @property {number} size
 * @property {string} [last_error]
 * @property {string} [broker_problem]
 * @property {string} accepted_at
 * @property {string} [deliver_at]
 * @property {string} [expires_at]
 * @property {string} [failed_at]
 * @property {string} [next_attempt_at]
 * @property {string} [confirmed_at]
 * @property {string} [overdue_at]
 * @property {string[]} [awaited_queues]
 * @property {string} [finished_at]
 */

/** @typedef {Content & Progress} Message */
/** @typedef {{reason: string, cause: string, attempts: number, at?: string, queue?: string}} Death */
/** @typedef {Content & {published_at?: string, death: Death, position: string}} DeadLetter */
/** @typedef {{reason: string, count: number}} Reason */
/** @typedef {Page<DeadLetter> & {previous?: string, offset: number, total: number, reasons: Reason[], snapshot: string, truncated?: boolean}} DeadPage */

/** @typedef {DeadLetter & {broker: string, queue: string, matched_by: string}} FoundLetter */
/** @typedef {Content & {broker: string, queue: string, replica?: string, expires_at: string}} Lease */
/** @typedef {{place: string, subject: string, outcome: string, detail: string}} Place */

/** @typedef {{event: string, at?: string, attempt?: number, reason?: string}} HistoryEntry */
/** @typedef {{queue?: string, stage: string, group?: string, possibilities: string[], tracked: boolean, history: HistoryEntry[]}} QueueHistory */
/** @typedef {Content & {broker: string, matched_by: string, history: HistoryEntry[], queues: QueueHistory[]}} MessageHistory */

/**
 * @typedef {object} Findings
 * @property {MessageHistory[]} messages
 * @property {FoundLetter[]} dead_letters
 * @property {Lease[]} leases
 * @property {Message[]} journal
 * @property {Place[]} places
 * @property {boolean} complete
 * @property {boolean} truncated
 */

/** @typedef {"publish" | "consume" | "inspect" | "bind" | "manage"} Right */
/** @typedef {{name: string, admin: boolean, monitor: boolean, brokers: string[], rights: Right[]}} Access */
/** @typedef {{broker?: string, queue?: string, exchange?: string}} Target */

/**
 * @template T
 * @typedef {{messages: T[], next?: string, total?: number, total_truncated?: boolean}} Page
 */

/** @typedef {"good" | "warn" | "bad" | "plain"} Tone */

/**
 * A view's content. The signal fires when the operator leaves it.
 * @typedef {(params: URLSearchParams, signal: AbortSignal) => import("./dom.js").Child} View
 */

export {};

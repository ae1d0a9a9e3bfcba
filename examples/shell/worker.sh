#!/usr/bin/env bash
# Works through a queue, one message at a time. SIGTERM or Ctrl-C stops it after the current one.
#
# Usage: worker.sh QUEUE
set -euo pipefail
(($# == 1)) || { echo "usage: worker.sh QUEUE" >&2; exit 2; }

gateway=${CONSIGN_URL:-http://127.0.0.1:8470}
url=${gateway%/}/v1/queues/$(jq -rn --arg name "$1" '$name | @uri')
visibility=${VISIBILITY:-30} # seconds until a dead worker's message comes again
quarter=$((visibility / 4)).$((visibility % 4 * 25))
bad_message=65 # the status that says that no further attempt could succeed

# Your work goes here, with the body on standard input. It ends at the first command that fails.
# Any message can come twice, so record the key in the same transaction as the effect.
handle() {
    local key=$1 job
    job=$(jq -es '.[0]') || return "$bad_message"
    echo "started $key"
    sleep "$(jq '.seconds // 0' <<<"$job")"
    jq -e '.fail | not' <<<"$job" >/dev/null
    echo "finished $key"
}

# call VERB FIELDS TIMEOUT sets $answer, which has `code` if it failed, and $pause, the seconds before another try.
call() {
    local response
    # From a pipe, the token stays out of the process list.
    if response=$(printf '%s\n' "Content-Type: application/json" ${CONSIGN_TOKEN:+"Authorization: Bearer $CONSIGN_TOKEN"} |
        curl -sS --max-time "$3" -H @- -d "$2" -w '\n"%header{retry-after}"' "$url/$1") &&
        answer=$(jq -ces '.[0] | select(has("messages") or has("results") or has("retryable"))' <<<"$response" 2>/dev/null); then
        pause=$(jq -s '.[1] | tonumber? // 1' <<<"$response")
    else
        answer='{"code": "no-answer", "detail": "no answer from the gateway", "retryable": true}' pause=1
    fi
    jq -r --arg verb "$1" 'select(.code) | "\($verb): \(.code): \(.detail)"' <<<"$answer" >&2
}

is() { jq -e "$1" <<<"$answer" >/dev/null; }

# Extends until its input ends, early enough to survive one lost request.
# If the lease is lost, the work still runs to its end.
keep_leased() {
    while read -rt "$quarter" || (($? > 128)); do
        call extend "{\"receipts\": [$1], \"visibility\": \"${visibility}s\"}" "$quarter"
        if is '.code and (.retryable | not)'; then return; fi
    done
}

# settle VERB RECEIPT [REASON]. Repeating it is safe. So is giving up, or `lease-expired`: the message then comes again.
settle() {
    local deadline=$((SECONDS + visibility + 60)) fields # A lease goes on while its gateway restarts.
    fields=$(jq -n --argjson receipt "$2" --arg reason "${3:-}" '{receipts: [$receipt]} + if $reason == "" then {} else {$reason} end')
    while call "$1" "$fields" "$quarter" && is .retryable && ((SECONDS <= deadline)); do sleep "$pause"; done
}

# Prints a message, or nothing. It fails if trying again cannot help.
pull() {
    call pull "{\"wait\": \"5s\", \"visibility\": \"${visibility}s\", \"body_encoding\": \"base64\"}" 30
    if is .retryable; then sleep "$pause"; elif is .code; then return 1; else jq -c '.messages[]' <<<"$answer"; fi
}

process() {
    local message=$1 receipt key status
    receipt=$(jq .receipt <<<"$message")
    key=$(jq -r '.idempotency_key // .message_id // ""' <<<"$message")
    if $stopping; then settle release "$receipt"; return; fi
    if [[ -z $key ]]; then settle reject "$receipt" "it has no key or message_id to tell a repeat by"; return; fi

    exec 3> >(keep_leased "$receipt")
    # Under `if` or `||`, bash would ignore a command that fails in the middle of `handle`.
    set +e
    (set -e; handle "$key") < <(jq -r .body <<<"$message" | base64 -d) 3>&-
    status=$?
    set -e
    exec 3>&-
    case $status in
        0) settle ack "$receipt" ;;
        "$bad_message") settle reject "$receipt" "the message is bad" ;;
        *) settle nack "$receipt" "the job failed with status $status" ;;
    esac
}

stopping=false
trap 'stopping=true' INT TERM
# The subshells ignore the signals, so a stop waits for the work, and for a pull that may have a lease on its way.
until $stopping; do
    message=$(trap '' INT TERM; pull)
    if [[ -n $message ]]; then (trap '' INT TERM; process "$message"); fi
done

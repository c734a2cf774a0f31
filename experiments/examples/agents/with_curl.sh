#!/bin/sh
# An agent in the shell. It needs curl and jq.
set -eu

request=$(jq --arg model "$OPENAI_MODEL" '{
  model: $model,
  messages: [{role: "user", content: "What is \(.a) times \(.b)?"}],
  tools: [{type: "function", function: {name: "multiply", description: "Multiply two numbers.", parameters: {
    type: "object", properties: {a: {type: "integer"}, b: {type: "integer"}}, required: ["a", "b"]}}}]}')

for _ in 1 2 3; do
  response=$(printf '%s' "$request" | curl --silent --show-error --fail "$OPENAI_BASE_URL/chat/completions" \
    --header "Authorization: Bearer $OPENAI_API_KEY" --header 'Content-Type: application/json' --data-binary @-)
  request=$(printf '%s' "$request" | jq --argjson response "$response" '
    $response.choices[0].message as $reply
    | .messages += [$reply] + [$reply.tool_calls[]? | {role: "tool", tool_call_id: .id,
        content: (.function.arguments | fromjson | if [.a, .b | numbers] | length == 2
          then .a * .b | tostring else "Give numbers a and b." end)}]')
  if printf '%s' "$request" | jq --exit-status --raw-output '.messages[-1] | select(.role == "assistant").content'; then
    break
  fi
done

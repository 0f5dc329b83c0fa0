//! Writing one of Anthropic's messages, and the events that build it.

use serde_json::{Value, json};

use crate::translate::answer::{AnswerEnding, AnswerWriter, Piece, PieceKind};
use crate::translate::new_id;

pub(super) struct MessageWriter {
    /// Without its content, until the end.
    message: Value,
    blocks: Vec<Value>,
    /// The block that text is being added to.
    open: Option<(PieceKind, String)>,
}

fn block(kind: PieceKind, text: &str) -> Value {
    match kind {
        PieceKind::Reasoning => json!({ "type": "thinking", "thinking": text, "signature": "" }),
        PieceKind::Text => json!({ "type": "text", "text": text }),
    }
}

impl MessageWriter {
    pub fn new(model: Value) -> Self {
        Self {
            message: json!({
                "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model, "content": [],
                "stop_reason": null, "stop_sequence": null, "usage": { "input_tokens": 0, "output_tokens": 0 },
            }),
            blocks: Vec::new(),
            open: None,
        }
    }

    fn start(&self, empty: &Value) -> Value {
        json!({ "type": "content_block_start", "index": self.blocks.len(), "content_block": empty })
    }

    fn delta(&self, delta: &Value) -> Value {
        json!({ "type": "content_block_delta", "index": self.blocks.len(), "delta": delta })
    }

    fn stop(&mut self, whole: Value) -> Value {
        let event = json!({ "type": "content_block_stop", "index": self.blocks.len() });
        self.blocks.push(whole);
        event
    }

    fn close(&mut self, events: &mut Vec<Value>) {
        if let Some((kind, text)) = self.open.take() {
            events.push(self.stop(block(kind, &text)));
        }
    }
}

impl AnswerWriter for MessageWriter {
    fn begin(&mut self, events: &mut Vec<Value>) {
        events.push(json!({ "type": "message_start", "message": self.message }));
    }

    fn write(&mut self, Piece { kind, text, .. }: Piece<'_>, events: &mut Vec<Value>) {
        if self.open.as_ref().is_none_or(|(open, _)| *open != kind) {
            self.close(events);
            events.push(self.start(&block(kind, "")));
        }
        self.open.get_or_insert((kind, String::new())).1 += text;
        events.push(self.delta(&match kind {
            PieceKind::Reasoning => json!({ "type": "thinking_delta", "thinking": text }),
            PieceKind::Text => json!({ "type": "text_delta", "text": text }),
        }));
    }

    fn end(&mut self, ending: &AnswerEnding, events: &mut Vec<Value>) -> Value {
        self.close(events);
        for call in &ending.calls {
            // A call that was cut short is left out: with any input, an agent would run it.
            let Some(input) = call.whole_arguments(ending.is_cut) else {
                continue;
            };
            let mut block =
                json!({ "type": "tool_use", "id": call.id, "name": call.name, "input": {} });
            events.push(self.start(&block));
            block["input"] = input;
            let json = block["input"].to_string();
            events.push(self.delta(&json!({ "type": "input_json_delta", "partial_json": json })));
            events.push(self.stop(block));
        }
        let reason = match ending {
            AnswerEnding { is_cut: true, .. } => "max_tokens",
            AnswerEnding {
                stop_sequence: Some(_),
                ..
            } => "stop_sequence",
            AnswerEnding { calls, .. } if !calls.is_empty() => "tool_use",
            _ => "end_turn",
        };
        // In this API the cached tokens are not part of the input's.
        let usage = json!({
            "input_tokens": ending.tokens_in.saturating_sub(ending.tokens_cached),
            "cache_read_input_tokens": ending.tokens_cached,
            "output_tokens": ending.tokens_out,
        });
        let delta = json!({ "stop_reason": reason, "stop_sequence": ending.stop_sequence });
        events.push(json!({ "type": "message_delta", "delta": delta, "usage": usage }));
        events.push(json!({ "type": "message_stop" }));

        let mut message = self.message.take();
        message["content"] = json!(self.blocks);
        message["stop_reason"] = json!(reason);
        message["stop_sequence"] = json!(ending.stop_sequence);
        message["usage"] = usage;
        message
    }
}

//! Whatever an engine sends, a client of each API gets the same content or an error.

use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};

use super::Api;
use super::content::{self, Finish};
use super::tests::translated;
use crate::openai::ApiError;
use crate::testing::seeded;

const CHATS: [Api; 4] = [Api::Chat, Api::Responses, Api::Messages, Api::OllamaChat];

const WHOLE_ARGUMENTS: [&str; 3] = [r#"{"path":"/a"}"#, r#"{"done":true}"#, "{}"];
const BROKEN_ARGUMENTS: [&str; 4] = [r#"{"path": "/a"#, "[1]", "null", "{}}"];

/// Bodies that come with status 200, and are no answer.
const NON_ANSWERS: [&str; 9] = [
    r#"{"error":{"message":"out of memory"}}"#,
    r#"{"error":"out of memory","choices":[{"message":{"content":""}}]}"#,
    r#"{"choices":[{"message":{"content":7}}]}"#,
    r#"{"choices":[{"message":{"content":"a"}"#,
    r#"{"choices":"none"}"#,
    "{}",
    "[]",
    "null",
    "<html>",
];

#[derive(Clone, Debug)]
struct ModelOutput {
    text: String,
    /// Of each call.
    arguments: Vec<&'static str>,
    is_cut: bool,
}

fn model_output() -> impl Strategy<Value = ModelOutput> {
    let arguments = select([&WHOLE_ARGUMENTS[..], &WHOLE_ARGUMENTS, &BROKEN_ARGUMENTS].concat());
    let parts = (
        r#"[a é😀"\\\n{}]{0,8}"#,
        prop::collection::vec(arguments, 0..3),
        any::<bool>(),
    );
    parts.prop_map(|(text, arguments, is_cut)| ModelOutput {
        text,
        arguments,
        is_cut,
    })
}

impl ModelOutput {
    fn finish_reason(&self) -> &'static str {
        if self.is_cut { "length" } else { "stop" }
    }

    fn whole(&self) -> String {
        let call =
            |arguments| json!({ "id": "a", "function": { "name": "f", "arguments": arguments } });
        let calls: Vec<_> = self.arguments.iter().map(call).collect();
        let message = json!({ "content": self.text, "tool_calls": calls });
        json!({ "choices": [{ "message": message, "finish_reason": self.finish_reason() }] })
            .to_string()
    }

    /// One character to an event.
    fn events(&self) -> Vec<String> {
        let mut deltas: Vec<_> = self
            .text
            .chars()
            .map(|letter| json!({ "content": letter }))
            .collect();
        for (index, arguments) in self.arguments.iter().enumerate() {
            let piece =
                |function| json!({ "tool_calls": [{ "index": index, "function": function }] });
            deltas.push(piece(json!({ "name": "f" })));
            deltas.extend(
                arguments
                    .chars()
                    .map(|letter| piece(json!({ "arguments": letter }))),
            );
        }
        let choices = deltas.into_iter().map(|delta| json!({ "delta": delta }));
        let last = json!({ "delta": {}, "finish_reason": self.finish_reason() });
        choices
            .chain([last])
            .map(|choice| json!({ "choices": [choice] }).to_string())
            .collect()
    }
}

/// The whole answer that a client ends up with, when an engine that speaks only chats sends these.
fn received(api: Api, is_streamed: bool, sent: &[String]) -> Result<String, ApiError> {
    let tool = json!({ "type": "function", "name": "f", "function": { "name": "f" } });
    let tool = if api == Api::Messages {
        json!({ "name": "f", "input_schema": {} })
    } else {
        tool
    };
    let mut request = translated(api, &json!({ "tools": [tool], "stream": is_streamed }));
    assert_eq!(request.refusals, []);
    let mut filter = request.take_filter();
    for json in sent {
        if is_streamed {
            filter.event(json.as_bytes())?;
        } else {
            filter.whole(json.clone().into())?;
        }
    }
    let Some(mut translator) = request.translator else {
        return Ok(sent.concat());
    };
    for json in sent {
        translator.take(&serde_json::from_str(json).unwrap(), &mut Vec::new());
    }
    Ok(translator.finish(&mut Vec::new()).to_string())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_whole_answer_keeps_its_content_or_is_an_error(output in model_output(), api in select(&CHATS)) {
        let has_broken_call = output.arguments.iter().any(|arguments| BROKEN_ARGUMENTS.contains(arguments));
        let answer = received(api, false, &[output.whole()]);
        prop_assert_eq!(answer.is_err(), has_broken_call && !output.is_cut);

        if let Ok(answer) = answer {
            let content = content::of_answer(api, answer.as_bytes()).unwrap().remove(0);
            prop_assert_eq!(&content.text, &output.text);
            prop_assert_eq!(content.finish == Some(Finish::Cut), output.is_cut);
            let arguments: Vec<_> = content.calls.iter().map(|call| call.arguments.as_str()).collect();
            if has_broken_call {
                prop_assert!(arguments.iter().all(|given| output.arguments.contains(given)), "{answer}");
            } else {
                prop_assert_eq!(arguments, output.arguments);
            }
        }
    }

    #[test]
    fn a_stream_comes_to_the_same_as_a_whole_answer(output in model_output(), api in select(&CHATS[1..])) {
        let summary = |answer: String| format!("{:?}", content::of_answer(api, answer.as_bytes()));
        let whole = received(api, false, &[output.whole()]).map(summary);
        let streamed = received(api, true, &output.events()).map(summary);
        prop_assert_eq!(whole.ok(), streamed.ok());
    }

    #[test]
    fn what_is_no_answer_is_an_error_wherever_it_comes(
        output in model_output(),
        api in select(&CHATS),
        fault in select(&NON_ANSWERS),
        position: prop::sample::Index,
    ) {
        let error = received(api, false, &[fault.into()]).unwrap_err();
        prop_assert_eq!(error.message().contains("out of memory"), fault.contains("out of memory"));

        let mut events = output.events();
        events.insert(position.index(events.len()), fault.into());
        prop_assert!(received(api, true, &events).is_err());
    }

    #[test]
    fn each_input_gets_a_vector_or_the_answer_is_an_error(
        vectors in prop::collection::vec(select(vec![json!([0.5]), json!([]), Value::Null, json!([null]), json!("?")]), 0..4),
        api in select(vec![Api::Embeddings, Api::OllamaEmbed]),
    ) {
        let data: Vec<_> = vectors.iter().map(|vector| json!({ "embedding": vector })).collect();
        let mut filter = translated(api, &json!({ "input": ["a", "b"] })).take_filter();
        let answer = filter.whole(json!({ "data": data }).to_string().into());
        prop_assert_eq!(answer.is_ok(), vectors == [json!([0.5]), json!([0.5])]);
    }
}

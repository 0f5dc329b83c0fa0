use std::sync::Mutex;
use std::time::Duration;

use tokio::io::{AsyncWriteExt, DuplexStream};
use tokio::task::JoinHandle;

use super::*;
use crate::error::Error;
use crate::os::files;

const PICKUP_TIMEOUT: Duration = Duration::from_millis(100);

service! {
    enum Counting reports String;
    CountTo(u32) -> String, yields u32;
    AskName() -> Option<String>, yields String;
    Hang() -> ();
}

fn lost(stray_lines: &str) -> Error {
    Error::new("lost").because(stray_lines)
}

fn connect() -> (Client<Counting>, DuplexStream) {
    let (near, far) = tokio::io::duplex(64);
    (Client::new(Box::new(near), lost), far)
}

fn serve(stream: DuplexStream) -> JoinHandle<Option<()>> {
    tokio::spawn(async {
        let mut server = Server::<Counting>::new(Box::new(stream));
        loop {
            match server.next_request().await? {
                Counting::CountTo(call) => {
                    let parts = server.caller().parts_of(&*call);
                    let report = server.caller().reporter();
                    let count = async {
                        for number in 1..=call.0 {
                            report(format!("at {number}"));
                            parts.send(number);
                        }
                        call.reply("done".into())
                    };
                    server.answer(count).await?;
                }
                Counting::AskName(call) => {
                    let answer = server.caller().parts_of(&*call).ask("name?".into());
                    server
                        .answer(async { call.reply(answer.await.unwrap()) })
                        .await?;
                }
                Counting::Hang(_) => server.answer(std::future::pending()).await?,
            }
        }
    })
}

#[tokio::test]
async fn progress_and_parts_come_in_order_before_the_reply() {
    let (mut client, far) = connect();
    serve(far);
    let seen = Mutex::new(Vec::new());
    let note = |text| seen.lock().unwrap().push(text);
    let mut pending = Pending::<Counting, _, _>::start(&mut client, CountTo(2))
        .await
        .unwrap();
    while let Some(number) = pending.next_part(note).await.unwrap() {
        note(number.to_string());
    }
    assert_eq!(*seen.lock().unwrap(), ["at 1", "1", "at 2", "2"]);
    assert_eq!(client.call(CountTo(1), drop).await.unwrap(), "done");
}

#[tokio::test]
async fn a_server_can_ask_a_question_during_a_call() {
    let (client, far) = connect();
    serve(far);
    let mut pending = Pending::<Counting, _>::start(client, AskName())
        .await
        .unwrap();
    assert_eq!(pending.next_part(drop).await.unwrap().unwrap(), "name?");
    pending.answer_question(Some("x".into())).await;
    assert_eq!(pending.reply(drop).await.unwrap().unwrap(), "x");
}

#[tokio::test]
async fn work_is_abandoned_when_its_client_goes() {
    let (client, far) = connect();
    let serving = serve(far);
    drop(Pending::<Counting, _>::start(client, Hang()).await.unwrap());
    assert_eq!(serving.await.unwrap(), None);
}

#[tokio::test]
async fn a_stream_that_ends_is_reported_with_what_else_was_printed() {
    let (client, mut far) = connect();
    far.write_all(b"module: not found\n").await.unwrap();
    drop(far);
    let mut pending = Pending::<Counting, _>::start(client, Hang()).await.unwrap();
    assert_eq!(
        format!("{:#}", pending.reply(drop).await.unwrap_err()),
        "lost: module: not found"
    );
    assert!(pending.is_broken());
}

#[tokio::test]
async fn a_reply_of_another_type_is_an_error() {
    let (mut client, mut far) = connect();
    far.write_all(b"{\"Done\":{\"Ok\":5}}\n").await.unwrap();
    let error = client.call(CountTo(0), drop).await.unwrap_err();
    assert!(error.to_string().contains("cannot understand"), "{error}");
}

#[tokio::test]
async fn a_posted_call_that_nobody_took_is_withdrawn() {
    let folder = tempfile::tempdir().unwrap();
    let mailbox = Mailbox::at(folder.path().into());
    let error = mailbox
        .call(CountTo(1), PICKUP_TIMEOUT, || true)
        .await
        .unwrap_err();
    assert!(error.to_string().contains("nothing was changed"));
    assert!(mailbox.take::<CountTo>().is_none());
}

#[tokio::test]
async fn a_posted_call_that_was_taken_may_take_its_time() {
    let folder = tempfile::tempdir().unwrap();
    let mailbox = Mailbox::at(folder.path().into());
    let answer = async {
        assert!(mailbox.take::<Hang>().is_none());
        let (ticket, _) = mailbox.take::<CountTo>().unwrap();
        tokio::time::sleep(PICKUP_TIMEOUT * 4).await;
        ticket.reply(Ok("done".into()));
    };
    let (reply, ()) =
        tokio::join!(biased; mailbox.call(CountTo(1), PICKUP_TIMEOUT, || true), answer);
    assert_eq!(reply.unwrap(), "done");
    assert!(files::entries(&folder.path().join(CountTo::NAME)).is_empty());
}

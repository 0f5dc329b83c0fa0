//! `/v1/files` and `/v1/batches`, as OpenAI's SDKs expect them.

use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::extract::{DefaultBodyLimit, FromRequest, Multipart, Path, Query, Request};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::StreamExt;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use super::store::{BatchStore, Stage, StoredBatch, StoredFile};
use crate::openai::ApiError;
use crate::translate::text;

const MAX_FILE_BYTES: usize = 2 << 30;

type SharedStore = Extension<Arc<BatchStore>>;
type ApiResult<T = Json<Value>> = Result<T, ApiError>;

/// Each request must bring the store of whoever sent it, as an extension.
pub(crate) fn router() -> Router {
    Router::new()
        .route(
            "/v1/files",
            get(list_files)
                .post(upload)
                .layer(DefaultBodyLimit::max(MAX_FILE_BYTES)),
        )
        .route("/v1/files/{id}", get(file).delete(delete_file))
        .route("/v1/files/{id}/content", get(content))
        .route("/v1/batches", get(list_batches).post(create))
        .route("/v1/batches/{id}", get(batch))
        .route("/v1/batches/{id}/cancel", post(cancel))
        .route_layer(middleware::from_fn(on_own_thread))
}

/// These routes work on files, which must not hold up the gateway's thread.
async fn on_own_thread(request: Request, next: Next) -> ApiResult<Response> {
    let runtime = tokio::runtime::Handle::current();
    tokio::task::spawn_blocking(move || runtime.block_on(next.run(request)))
        .await
        .map_err(failed)
}

fn failed(error: impl std::fmt::Display) -> ApiError {
    ApiError::new(
        StatusCode::INTERNAL_SERVER_ERROR,
        "storage_failed",
        format!("{error:#}"),
    )
}

fn object(kind: &str, value: &impl Serialize) -> Value {
    let mut object = json!(value);
    object["object"] = kind.into();
    if kind == "file" {
        object["status"] = "processed".into();
    }
    object
}

#[derive(Deserialize)]
struct Page {
    after: Option<String>,
    limit: Option<usize>,
    purpose: Option<String>,
    #[serde(default)]
    order: PageOrder,
}

#[derive(Default, Deserialize)]
enum PageOrder {
    #[default]
    #[serde(rename = "desc")]
    NewestFirst,
    #[serde(rename = "asc")]
    OldestFirst,
}

impl Page {
    /// Ids sort by age, so a page also follows an object that has been deleted since.
    fn of(&self, objects: impl Iterator<Item = Value>) -> Json<Value> {
        let compare = |one: &str, other: &str| match self.order {
            PageOrder::OldestFirst => one.cmp(other),
            PageOrder::NewestFirst => other.cmp(one),
        };
        let mut data = Vec::from_iter(objects);
        if let Some(purpose) = &self.purpose {
            data.retain(|object| object["purpose"] == *purpose);
        }
        if let Some(after) = &self.after {
            data.retain(|object| compare(text(&object["id"]), after).is_gt());
        }
        data.sort_by(|one, other| compare(text(&one["id"]), text(&other["id"])));
        let has_more = !data
            .split_off(self.limit.unwrap_or(100).min(data.len()))
            .is_empty();
        let id = |object: Option<&Value>| object.map(|object| object["id"].clone());
        Json(
            json!({ "object": "list", "first_id": id(data.first()), "last_id": id(data.last()), "has_more": has_more, "data": data }),
        )
    }
}

/// An id from a client becomes part of a path only once it has been found among ours.
fn find_file(store: &BatchStore, id: &str) -> ApiResult<StoredFile> {
    store
        .files()
        .map_err(failed)?
        .into_iter()
        .find(|file| file.id == id)
        .ok_or_else(|| ApiError::not_found(format!("there is no file {id}")))
}

fn find_batch(store: &BatchStore, id: &str) -> ApiResult<StoredBatch> {
    store
        .batches()
        .into_iter()
        .find(|batch| batch.id == id)
        .ok_or_else(|| ApiError::not_found(format!("there is no batch {id}")))
}

fn never_expires(field: &str) -> ApiError {
    ApiError::invalid(format!(
        "`{field}` cannot be obeyed: a file stays until you delete it"
    ))
    .of_field(field)
}

/// multer takes a form for cut short if all of it arrives between two looks for its start. So that must be there first.
async fn form_in(request: Request) -> ApiResult<Multipart> {
    let (head, body) = request.into_parts();
    let mut chunks = body.into_data_stream().peekable();
    std::pin::Pin::new(&mut chunks).peek().await;
    let request = Request::from_parts(head, Body::from_stream(chunks));
    Multipart::from_request(request, &())
        .await
        .map_err(ApiError::invalid)
}

async fn upload(Extension(store): SharedStore, request: Request) -> ApiResult {
    let mut form = form_in(request).await?;
    let id = store.new_id("file-").map_err(failed)?;
    let draft = tempfile::TempPath::try_from_path(store.contents(&id).with_extension("part"))
        .map_err(failed)?;
    let mut filename = None;
    let mut purpose = "batch".to_owned();
    while let Some(mut field) = form.next_field().await.map_err(ApiError::invalid)? {
        if field.name() == Some("file") {
            filename = Some(field.file_name().unwrap_or("upload").to_owned());
            let mut file = tokio::fs::File::create(&draft).await.map_err(failed)?;
            while let Some(chunk) = field.chunk().await.map_err(|error| {
                ApiError::new(error.status(), "invalid_request", error.body_text())
            })? {
                file.write_all(&chunk).await.map_err(failed)?;
            }
            file.flush()
                .await
                .and(file.sync_all().await)
                .map_err(failed)?;
        } else if field.name() == Some("purpose") {
            purpose = String::from_utf8_lossy(
                &field
                    .chunk()
                    .await
                    .map_err(ApiError::invalid)?
                    .unwrap_or_default(),
            )
            .into();
        } else if field
            .name()
            .is_some_and(|name| name.starts_with("expires_after"))
        {
            return Err(never_expires("expires_after"));
        }
    }
    let filename = filename.ok_or_else(|| ApiError::invalid("the form has no `file`"))?;
    draft.persist(store.contents(&id)).map_err(failed)?;
    Ok(Json(object(
        "file",
        &store.add_file(id, filename, purpose).map_err(failed)?,
    )))
}

async fn list_files(Extension(store): SharedStore, Query(page): Query<Page>) -> ApiResult {
    Ok(page.of(store
        .files()
        .map_err(failed)?
        .iter()
        .map(|file| object("file", file))))
}

async fn file(Extension(store): SharedStore, Path(id): Path<String>) -> ApiResult {
    Ok(Json(object("file", &find_file(&store, &id)?)))
}

async fn content(Extension(store): SharedStore, Path(id): Path<String>) -> ApiResult<Body> {
    let file = tokio::fs::File::open(store.contents(&find_file(&store, &id)?.id))
        .await
        .map_err(failed)?;
    Ok(Body::from_stream(
        tokio_util::io::ReaderStream::with_capacity(file, 256 << 10),
    ))
}

async fn delete_file(Extension(store): SharedStore, Path(id): Path<String>) -> ApiResult {
    let id = find_file(&store, &id)?.id;
    if let Some(batch) = store
        .batches()
        .iter()
        .find(|batch| batch.is_open() && batch.input_file_id == id)
    {
        return Err(ApiError::invalid(format!(
            "{} still reads this file: cancel it first",
            batch.id
        )));
    }
    store.remove_file(&id);
    Ok(Json(json!({ "id": id, "object": "file", "deleted": true })))
}

#[derive(Deserialize)]
struct Order {
    input_file_id: String,
    endpoint: String,
    completion_window: String,
    #[serde(default)]
    metadata: Value,
    output_expires_after: Option<Value>,
}

async fn create(Extension(store): SharedStore, body: Bytes) -> ApiResult {
    let Order {
        input_file_id,
        endpoint,
        completion_window,
        metadata,
        output_expires_after,
    } = serde_json::from_slice(&body).map_err(ApiError::invalid)?;
    if output_expires_after.is_some() {
        return Err(never_expires("output_expires_after"));
    }
    let batch = StoredBatch {
        input_file_id: find_file(&store, &input_file_id)?.id,
        id: store.new_id("batch_").map_err(failed)?,
        endpoint,
        completion_window,
        metadata,
        status: Stage::Validating,
        created_at: jiff::Timestamp::now().as_second(),
        request_counts: Default::default(),
        output_file_id: None,
        error_file_id: None,
        errors: Value::Null,
        times: Default::default(),
    };
    store.add_batch(batch.clone()).map_err(failed)?;
    Ok(Json(object("batch", &batch)))
}

async fn list_batches(Extension(store): SharedStore, Query(page): Query<Page>) -> Json<Value> {
    page.of(store.batches().iter().map(|batch| object("batch", batch)))
}

async fn batch(Extension(store): SharedStore, Path(id): Path<String>) -> ApiResult {
    Ok(Json(object("batch", &find_batch(&store, &id)?)))
}

async fn cancel(Extension(store): SharedStore, Path(id): Path<String>) -> ApiResult {
    let is_current = store
        .batches()
        .iter()
        .find(|batch| batch.is_open())
        .is_some_and(|batch| batch.id == id);
    let cancelled = match find_batch(&store, &id)? {
        batch if matches!(batch.status, Stage::Cancelling | Stage::Cancelled) => Ok(Some(batch)),
        batch if !batch.is_open() => {
            return Err(ApiError::new(
                StatusCode::CONFLICT,
                "invalid_request",
                "the batch has finished",
            ));
        }
        _ if is_current => store.update(&id, |batch| batch.advance(Stage::Cancelling)),
        _ => store.close(&id, Ok(Stage::Cancelled)),
    };
    Ok(Json(object("batch", &cancelled.map_err(failed)?)))
}

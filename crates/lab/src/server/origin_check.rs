//! Rejects requests from other web sites. A browser lets any page send requests to loopback, under its own Origin or,
//! through DNS rebinding, under its own Host.

use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::api::ApiError;

pub(super) async fn admit(request: Request, next: Next) -> Response {
    match rejection_reason(request.headers()) {
        Some(message) => ApiError(StatusCode::FORBIDDEN, message.to_owned()).into_response(),
        None => next.run(request).await,
    }
}

fn rejection_reason(headers: &HeaderMap) -> Option<&'static str> {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST.as_str()).unwrap_or_default();
    // Any port is allowed, because a tunnel may change it.
    let name = host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    if !["localhost", "127.0.0.1", "[::1]"].iter().any(|own| own.eq_ignore_ascii_case(name)) {
        return Some("the lab answers only as localhost or 127.0.0.1");
    }
    // A link may lead here, but what a script or an image of another site sends has no Origin either.
    let is_embedded = text("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none"))
        && text("sec-fetch-dest") != Some("document");
    let is_foreign = text(header::ORIGIN.as_str()).is_some_and(|origin| origin.strip_prefix("http://") != Some(host));
    (is_embedded || is_foreign).then_some("the lab answers only its own page")
}

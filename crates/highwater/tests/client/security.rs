//! Clients that a listener will never let in. `tests/acceptance/test_secure_client.py` has those that get in.

use highwater_client::consumer::ConsumeError;
use highwater_client::producer::SendCause;
use highwater_client::{Error, Mechanism, Producer, Record};

use crate::support::{DEADLINE, Site, TOPIC, in_time, partition};

#[tokio::test]
async fn a_producer_and_consumers_report_a_refused_login_instead_of_retrying() {
    let site = Site::with_topic(&[&[1]], &[]).await;
    let producer = Producer::builder(&site.bootstrap).login(Mechanism::ScramSha256, "a", "b").max_block(DEADLINE * 2);
    let error =
        in_time("the refusal", producer.build().unwrap().send(Record::new(TOPIC).value("x"))).await.unwrap_err();
    assert!(matches!(error.cause(), SendCause::Cluster(Error::SecurityMismatch { .. })), "{error}");
    assert!(!error.may_be_stored());

    let consumer = || site.consumer().login(Mechanism::ScramSha256, "a", "b");
    let mut reader = consumer().build().unwrap();
    let mut member = consumer().group("g").build().unwrap();
    reader.assign([partition(0)]).unwrap();
    member.subscribe([TOPIC]).unwrap();
    for mut consumer in [reader, member] {
        let error = consumer.poll(DEADLINE).await.unwrap_err();
        assert!(matches!(error, ConsumeError::Cluster(Error::SecurityMismatch { .. })), "{error}");
    }
}

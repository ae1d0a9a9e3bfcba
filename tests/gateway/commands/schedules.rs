//! `consign schedules`, and the options for push and limits.

use super::run::*;
use crate::support::*;

#[tokio::test]
async fn a_schedule_is_set_listed_exported_paused_and_deleted() {
    let (gateway, _) = isolated("queues = [{ name = 'q' }]").await;
    let set =
        cli(&gateway, "schedules set nightly --queue q -H team=a --timezone Europe/Paris --cron").arg("30 2 * * *");
    let shown = set.input([0xff, b'\n']).ok().await;
    assert!(shown.contains("Europe/Paris") && shown.matches(":30:00").count() == 5, "{shown}");
    assert!(cli(&gateway, "schedules pause nightly").ok().await.contains("paused"));
    assert!(cli(&gateway, "schedules list").ok().await.lines().nth(1).unwrap().contains("queue q"));
    assert_eq!(json_lines(&cli(&gateway, "schedules resume nightly --json").ok().await)[0]["state"], "active");

    let exported = cli(&gateway, "topology export").ok().await;
    assert_eq!(cli(&gateway, "schedules delete nightly").ok().await, "nightly deleted\n");
    assert!(cli(&gateway, "topology apply -").input(&exported).ok().await.starts_with("+ schedule \"nightly\""));
    let message = json!({"queue": "q", "body": "/wo=", "body_encoding": "base64", "headers": {"team": "a"}});
    assert_eq!(json_lines(&cli(&gateway, "schedules show nightly --json").ok().await)[0]["message"], message);
    assert_eq!(cli(&gateway, "topology apply -").input(&exported).ok().await, "");
    assert!(
        cli(&gateway, "topology apply -").input(exported.replace("30 2", "30 4")).ok().await.starts_with("~ schedule")
    );
    assert_eq!(cli(&gateway, "topology apply - --prune").input("queues = []").ok().await, "- schedule \"nightly\"\n");
}

#[tokio::test]
async fn a_push_and_limits_are_options_of_a_queue() {
    let sink = Sink::start(200).await;
    let (gateway, _) =
        isolated(&format!("[[endpoints]]\nname = 'e'\nurl = '{}'\nsecrets = '{}'", sink.url, "A".repeat(32))).await;
    cli(&gateway, "queue declare q --push-endpoint e --push-path in --max-rate 2.5 --max-in-flight 3").ok().await;
    gateway.publish("q", "x").await;
    assert_eq!(sink.gets(1).await[0].path, "/in");
    let exported = cli(&gateway, "topology export").ok().await;
    assert!(
        exported.contains("push = { endpoint = \"e\", path = \"in\" }") && exported.contains("max_rate = 2.5"),
        "{exported}"
    );
    assert_eq!(cli(&gateway, "topology apply -").input(&exported).ok().await, "");
    let updated = json_lines(&cli(&gateway, "queue update q --reset push-path --json").ok().await).remove(0);
    assert_eq!(updated["policy"]["push"], json!({"endpoint": "e", "path": ""}));
}

"""The conformance job under Hugging Face's Trainer."""

from conformance.loops import loop


@loop
def huggingface(job):
    from loops.huggingface_jobs import trainer_for  # transformers is slow to import

    import gradguard

    trainer = trainer_for(job.net, job.steps, device=job.device, optimizer=job.optimizer, lr_scheduler_type="constant")
    trainer.compute_loss = lambda model, inputs, **_: model(**inputs)
    job.guard = gradguard.protect(trainer, job.policy) if job.guarded else None
    trainer.train()

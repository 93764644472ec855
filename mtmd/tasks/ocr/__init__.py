"""OCR: conversion of pages to Markdown."""
